"""The state of autograd and torch.func, and what autograd keeps on a tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from torchrig.torch_internals.lookup import private, private_attribute

# The features that an error names if this torch lacks a private name.
_LINKING = "Linking a backward operator to its forward operator"
_RECOMPUTATION = "Telling recomputation from a gradient's own work"
_COMPARE = "The accuracy compare"
_HOOKS = "Reading a tensor's gradient hooks"


def is_in_backward() -> bool:
    graph_task_id = private("torch._C._current_graph_task_id", "Telling backward from forward")
    return graph_task_id() != -1  # -1 means that no backward pass is running


def is_in_func_transform() -> bool:
    """Whether the caller runs inside a torch.func transform, such as vmap or grad."""
    return bool(private("torch._C._functorch.peek_interpreter_stack", _COMPARE)())


def newest_node() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return private("torch._C._autograd._get_sequence_nr", _LINKING)() - 1


def running_node() -> int | None:
    """The sequence number of the autograd node whose backward is running, if there is one."""
    node = private("torch._C._current_autograd_node", _LINKING)()
    return node_number(node) if node else None


def node_number(node: Any) -> int:
    return private_attribute(node, "_sequence_nr", _LINKING)()


def is_in_function_forward() -> bool:
    """Whether the caller is in an autograd.Function's forward, where forward-mode AD is off."""
    return not private("torch._C._is_fwd_grad_enabled", _RECOMPUTATION)()


def has_saved_tensor_hooks() -> bool:
    innermost_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks", _RECOMPUTATION)
    return innermost_hooks(True) is not None  # True: also while dynamo is tracing


@contextmanager
def around_each_backward(
    around: Callable[[list[Any], bool], AbstractContextManager[Any]], *, uncompiled: bool = False
) -> Iterator[None]:
    """Run every backward pass, nested ones too, within `around(outputs, create_graph)`.

    An output is a tensor or a gradient edge. `uncompiled` keeps dynamo from compiling `around`.
    """
    private("torch.autograd._engine_run_backward", _RECOMPUTATION)  # raises if it is missing
    # `private` caches its result, and this function may have been patched since.
    run_backward = torch.autograd._engine_run_backward

    def run_within(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        # After the outputs, torch passes their gradients, `retain_graph` and `create_graph`.
        create_graph = args[2] if len(args) > 2 else kwargs.get("create_graph", False)
        with around(list(outputs), create_graph):
            return run_backward(outputs, *args, **kwargs)

    patched = torch.compiler.disable(run_within) if uncompiled else run_within
    with patch.object(torch.autograd, "_engine_run_backward", patched):
        yield


def before_next_backward(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` just before the next backward pass, and return a function that cancels this.

    `callback` must call that function, or `call_and_run` would call itself for ever. After that,
    `callback` may install hooks that see the same backward pass.
    """

    def call_and_run(*args: Any, **kwargs: Any) -> Any:
        callback()
        return torch.autograd._engine_run_backward(*args, **kwargs)

    patcher = patch.object(torch.autograd, "_engine_run_backward", call_and_run)
    patcher.start()
    return patcher.stop


def nodes_behind(outputs: Sequence[Any]) -> list[Any]:
    """List the autograd nodes that a backward pass from `outputs` runs."""
    waiting = [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
    nodes: dict[Any, None] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(nodes)


def leaves_of(outputs: Sequence[Any]) -> list[Tensor]:
    """List the tensors that a backward pass from `outputs` gives gradients to."""
    return [node.variable for node in nodes_behind(outputs) if hasattr(node, "variable")]


def version(tensor: Tensor) -> int:
    """A counter that grows with each in-place change of the tensor."""
    return private_attribute(tensor, "_version", _COMPARE)


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or `tensor` itself if it is no view."""
    base = private_attribute(tensor, "_base", _COMPARE)
    return tensor if base is None else base


def count_gradient_hooks(tensor: Tensor) -> int:
    return len(private_attribute(tensor, "_backward_hooks", _HOOKS) or ())


def copy_gradient_hooks(source: Tensor, target: Tensor) -> None:
    gradient_hooks = private_attribute(source, "_backward_hooks", _HOOKS) or {}
    for hook in gradient_hooks.values():
        target.register_hook(hook)
    accumulation_hooks = private_attribute(source, "_post_accumulate_grad_hooks", _HOOKS) or {}
    for hook in accumulation_hooks.values():
        target.register_post_accumulate_grad_hook(hook)
