"""Runs inside the script: records the calls that its training loop makes between modules.

A module's call is recorded whole, and so is a custom autograd function's. The record is a graph,
like autograd's: a tensor's `Value` refers to the call that made it, and a call to its inputs. So
whatever leads to no live tensor is freed, however long the script runs before its first loss.

A tensor is *from weights* if it was computed from a weight, and is *data* otherwise. Calls on
tensors from weights are recorded. Data is mostly just copied, when a recorded call first uses it.
"""

import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.models.from_script.names import is_wrapper
from torchrig.models.from_script.tape import Slot, apply_function
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import holds_integers, is_strided
from torchrig.torch_internals import autograd

_RANDOM_FUNCTION = re.compile(
    r"^rand|dropout|gumbel|rrelu|"
    r"(multinomial|bernoulli|normal|uniform|poisson|exponential|dirichlet|standard_gamma)_?$"
)
# Is given the tensors that backward starts from, and the gradient or None for each.
OnBackward = Callable[[list[Tensor], list[Tensor | None]], None]


@dataclass(eq=False)
class Value:
    """What is known of one of the script's tensors."""

    slot: int  # the number that stands for the tensor in recorded calls
    shape: tuple[int, ...]
    version: int  # torch's count of its changes in place
    writers: list["RecordedCall"]  # the calls that changed its memory. Its views share this list
    made_by: "RecordedCall | None" = None
    is_from_weights: bool = False  # it was computed from a weight, with or without gradients
    copy: Tensor | None = None  # of data that no recorded call made, as it was when first used
    leaf: Tensor | None = None  # the tensor itself, if it may be a weight
    has_unseen_gradient: bool = False  # it comes from weights, through code that was not seen


@dataclass(eq=False)
class RecordedCall:
    """One call of a torch function, a module or a custom autograd function."""

    order: int  # a later call has a higher number
    function: Callable[..., Any]  # or a module
    args: Any  # with a Slot for each tensor
    kwargs: dict[str, Any]
    inputs: list[Value]
    has_gradients: bool
    autocast: torch.dtype | None
    results: dict[str, int] = field(default_factory=dict)  # slots, by path in what it returned
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of those results
    changed: tuple[int, ...] = ()  # the slots that it changed in place
    # Copies of the results, by slot, if they depend on weights or on chance. With these, the rest
    # of a tape can be checked without running any module.
    copies: dict[int, Tensor] = field(default_factory=dict)

    @property
    def module(self) -> nn.Module | None:
        return self.function if isinstance(self.function, nn.Module) else None

    @property
    def weights(self) -> list[Tensor]:
        """The weights of its module, and the inputs that may be weights."""
        weights = [value.leaf for value in self.inputs if value.leaf is not None]
        if self.module is not None:
            weights += self.module.parameters()
        return weights


def calls_behind(values: Iterable[Value], before: float = float("inf")) -> list[RecordedCall]:
    """Return the calls on which `values` depend, in the script's order.

    A change in place counts only if it came before the use, and `before` is the order of that use.
    """
    needed: set[RecordedCall] = set()
    pending = [(value, before) for value in values]
    while pending:
        value, used_at = pending.pop()
        for call in (value.made_by, *value.writers):
            if call is not None and call.order < used_at and call not in needed:
                needed.add(call)
                pending += [(source, call.order) for source in call.inputs]
    return sorted(needed, key=lambda call: call.order)


def batch_sizes_of(inputs: Iterable[Tensor]) -> set[int]:
    """Return the sizes that may be the batch's. A sequence may have its batch second."""
    sizes: set[int] = set()
    for tensor in filter(is_strided, inputs):
        may_be_sequence = tensor.ndim == 3 or holds_integers(tensor)
        sizes.update(tensor.shape[: 2 if may_be_sequence else 1])
    return sizes


class Recorder(TorchFunctionMode):
    """Records the calls of the thread that installs it, for the rest of the process.

    It is paused during each call, so that the calls within a module are not recorded.
    """

    def __init__(self, on_backward: OnBackward) -> None:
        super().__init__()
        self._on_backward = on_backward
        self._values = WeakIdKeyDictionary()  # by tensor
        self._writers = WeakIdKeyDictionary()  # by storage
        self._numbers = itertools.count()  # for slots, and for the order of calls
        self._batch_sizes: set[int] = set()
        self._thread = threading.get_ident()
        self._is_paused = False
        # The first call of each module, which stands in if a loss cannot be followed back to it.
        self.first_calls: dict[nn.Module, RecordedCall] = {}

    def install(self) -> None:
        self._watch_module_calls()
        self._watch_custom_functions()
        self.__enter__()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self._is_paused
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_recording():
            return func(*args, **kwargs)
        with self.paused():
            if not _is_backward(func, args, kwargs):
                return self.call(func, args, kwargs)
            roots = _as_list(args[0])
            self._on_backward(roots, _root_gradients(roots, kwargs))
            return func(*args, **kwargs)

    def value_of(self, tensor: Tensor, *, as_data: bool = False) -> Value:
        """Return the tensor's Value, which is new if the tensor is unknown or is changed data.

        A new Value holds a copy of the tensor, or the tensor itself if that may be a weight. With
        `as_data`, a tensor that a recorded call made from data alone gets a new Value too.
        """
        value: Value | None = self._values.get(tensor)
        if value is not None:
            if value.is_from_weights or value.leaf is not None:
                return value
            is_current = value.version == _version(tensor) and not tensor.requires_grad
            must_forget_its_call = as_data and value.made_by is not None
            if is_current and not must_forget_its_call:
                return value

        value = self._new_value(tensor)
        if tensor.requires_grad and tensor.is_leaf:
            value.leaf = tensor
        else:
            value.copy = tensor.detach().clone()
            value.has_unseen_gradient = tensor.requires_grad
            value.is_from_weights = tensor.requires_grad
        return value

    def call(self, function: Any, args: Any, kwargs: dict[str, Any], run: Any = None) -> Any:
        """Make a call, through `run` if that is given, and record it if a loss may need it."""
        run = run or function
        tensors = list(named_tensors((args, kwargs)).values())
        is_module = isinstance(function, nn.Module)
        has_gradients = torch.is_grad_enabled()
        uses_weights = has_gradients and (is_module or any(t.requires_grad for t in tensors))
        has_input_from_weights = any(self._is_from_weights(tensor) for tensor in tensors)
        is_evaluation = is_module and not has_gradients
        if is_evaluation or any(map(nn.parameter.is_lazy, tensors)):
            return run(*args, **kwargs)
        if not (uses_weights or has_input_from_weights):
            return self._call_on_data(function, run, args, kwargs, tensors)

        call = self._describe(function, args, kwargs)
        result = run(*args, **kwargs)
        results = named_tensors(result)
        changed = self._changed_inputs(call, tensors)
        passes_gradient = any(tensor.requires_grad for tensor in (*results.values(), *changed))
        is_random = bool(_RANDOM_FUNCTION.search(getattr(function, "__name__", "")))
        if not passes_gradient:
            # Noise is data. So is a buffer of the script's, even if it stores a module's results.
            # Such a call is not recorded, and what it changed is copied anew at its next use.
            writes_to_buffer = not all(map(self._is_from_weights, changed))
            if is_random or writes_to_buffer or not has_input_from_weights:
                for tensor in changed:
                    self._values.pop(tensor, None)
                return result

        self._note_changes(call, changed)
        if not is_module:  # a function may hand its input on, as `to` and `contiguous` do
            input_ids = set(map(id, tensors))
            results = {path: t for path, t in results.items() if id(t) not in input_ids}
        self._note_results(call, results, is_from_weights=True)
        if is_random or call.weights or function is torch.autograd.grad:
            for tensor in (*results.values(), *changed):
                call.copies[self._values[tensor].slot] = tensor.detach().clone()
        if is_module:
            self.first_calls.setdefault(function, call)
            self._batch_sizes |= batch_sizes_of(tensors)
        return result

    def _call_on_data(
        self, function: Any, run: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Record a call on data only if it hides the batch, as `mask.sum()` and `y.view(-1)` do.

        Such a result no longer starts with the batch's size. A copy of it could not be cut into
        samples, so it must be computed anew for another batch.
        """
        if not tensors or not all(map(self._follows_batch, tensors)):
            return run(*args, **kwargs)
        versions = list(map(_version, tensors))
        result = run(*args, **kwargs)

        is_in_place = versions != list(map(_version, tensors))
        is_random = _RANDOM_FUNCTION.search(getattr(function, "__name__", ""))
        hides_batch = isinstance(result, Tensor) and not self._follows_batch(result)
        if hides_batch and not is_in_place and not is_random:
            call = self._describe(function, args, kwargs)
            self._note_results(call, {"": result}, is_from_weights=False)
        return result

    def _follows_batch(self, tensor: Tensor) -> bool:
        """Whether it needs no gradient, and starts with the batch's size or has a recorded call."""
        if tensor.requires_grad or not is_strided(tensor):
            return False
        if tensor.ndim and len(tensor) in self._batch_sizes:
            return True
        return tensor in self._values and self._values[tensor].made_by is not None

    def _is_from_weights(self, tensor: Tensor) -> bool:
        return tensor in self._values and self._values[tensor].is_from_weights

    def _describe(self, function: Any, args: Any, kwargs: dict[str, Any]) -> RecordedCall:
        """Start the record of a call, with a Slot for each tensor and no results yet."""
        inputs = []

        def to_slot(_: str, tensor: Tensor) -> Slot:
            inputs.append(self.value_of(tensor, as_data=isinstance(function, nn.Module)))
            return Slot(inputs[-1].slot)

        args, kwargs = map_tensors(to_slot, (args, kwargs))
        return RecordedCall(
            order=next(self._numbers),
            function=function,
            args=args,
            kwargs=kwargs,
            inputs=inputs,
            has_gradients=torch.is_grad_enabled(),
            autocast=_autocast_dtype(function),
        )

    def _changed_inputs(self, call: RecordedCall, tensors: list[Tensor]) -> list[Tensor]:
        """Return the inputs that the call changed in place, other than weights.

        This also brings the `version` of each input's Value up to date.
        """
        changed = []
        for tensor, value in zip(tensors, call.inputs, strict=True):
            changes_gradient = call.function in (Tensor.register_hook, Tensor.requires_grad_)
            if value.leaf is None and (changes_gradient or value.version != _version(tensor)):
                changed.append(tensor)
            value.version = _version(tensor)
        return changed

    def _note_changes(self, call: RecordedCall, changed: list[Tensor]) -> None:
        values = [self._values[tensor] for tensor in changed]
        call.changed = tuple(value.slot for value in values)
        for value in values:
            value.writers.append(call)
            value.is_from_weights = True

    def _note_results(
        self, call: RecordedCall, results: dict[str, Tensor], *, is_from_weights: bool
    ) -> None:
        seen_ids = set()  # a tensor that is returned twice gets its first path
        for path, tensor in results.items():
            if id(tensor) in seen_ids:
                continue
            seen_ids.add(id(tensor))
            value = self._new_value(tensor)
            value.made_by = call
            value.is_from_weights = is_from_weights
            call.results[path] = value.slot
            call.shapes.append(value.shape)

    def _new_value(self, tensor: Tensor) -> Value:
        try:
            writers = self._writers.setdefault(tensor.untyped_storage(), [])
        except (NotImplementedError, RuntimeError):  # it is sparse, or is one of vmap's
            writers = []
        shape = () if tensor.is_nested else tuple(tensor.shape)
        value = Value(next(self._numbers), shape, _version(tensor), writers)
        self._values[tensor] = value
        return value

    def _is_recording(self) -> bool:
        return not self._is_paused and threading.get_ident() == self._thread

    def _watch_module_calls(self) -> None:
        """Patch nn.Module, since a hook on all modules would not get their keyword arguments."""
        call_module = nn.Module.__call__

        @functools.wraps(call_module)
        def record_and_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_recording():
                with self.paused():
                    if _is_model(module):
                        run = functools.partial(call_module, module)
                        return self.call(module, args, kwargs, run)
            return call_module(module, *args, **kwargs)

        nn.Module.__call__ = record_and_call  # type: ignore[method-assign]

    def _watch_custom_functions(self) -> None:
        """Patch `Function.apply`. The calls in a function's forward say nothing of its backward."""
        class_method = vars(torch.autograd.Function)["apply"]

        def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._is_recording():
                return class_method.__get__(None, function)(*args, **kwargs)
            if function is CheckpointFunction:  # it would hide the modules that it calls
                checkpointed, _, *inputs = args
                return checkpointed(*inputs)
            with self.paused():
                return self.call(functools.partial(apply_function, function), args, kwargs)

        torch.autograd.Function.apply = classmethod(apply)


def _is_backward(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call computes the weights' gradients, and not an input's for a penalty."""
    if function is torch.autograd.grad and not kwargs.get("create_graph"):
        return any(isinstance(tensor, nn.Parameter) for tensor in _as_list(args[1]))
    return function in (Tensor.backward, torch.autograd.backward)


def _root_gradients(roots: list[Tensor], kwargs: dict[str, Any]) -> list[Any]:
    """Return the gradient that a backward call was given for each root, or None for each."""
    # These are its names in Tensor.backward, autograd.backward and autograd.grad.
    for key in ("gradient", "grad_tensors", "grad_outputs"):
        if kwargs.get(key) is not None:
            return _as_list(kwargs[key])
    return [None] * len(roots)


def _is_model(module: nn.Module) -> bool:
    """Whether to record the module's call whole, which needs a module with parameters.

    Otherwise the calls within it are recorded. That goes for a loss, for a wrapper such as DDP, and
    for a module under `functional_call`, whose weights are the results of other calls.
    """
    first_weight = next(module.parameters(), None)
    return isinstance(first_weight, nn.Parameter) and not is_wrapper(module)


def _autocast_dtype(function: Any) -> torch.dtype | None:
    """Return the dtype of the autocast that a call runs under, or that accelerate gave a module."""
    if isinstance(function, nn.Module) and "_original_forward" in vars(function):
        from accelerate.state import AcceleratorState

        dtypes = {"fp16": torch.float16, "bf16": torch.bfloat16}
        return dtypes.get(AcceleratorState().mixed_precision)

    accelerator = torch.accelerator.current_accelerator()
    for device_type in ("cpu", accelerator.type) if accelerator else ("cpu",):
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    return None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else autograd.version(tensor)


def _as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)
