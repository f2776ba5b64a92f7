"""Makes a workload of what a user's function returns.

That is `(module, inputs)` or `(module, inputs, loss)`. The inputs are one batch, a Dataset or a
DataLoader, or a dict of those with `train` and a held-out split. The loss takes the output, or the
output and the targets. With no loss, the model's own is used if its output has one.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from torchrig.core.errors import RigError
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload, projection, split_inputs

LABEL_NAMES = ("labels", "label", "targets", "target", "y")
HELD_OUT_NAMES = ("eval", "validation", "valid", "val", "test")


def as_workload(name: str, returned: Any, batch: int | None, usual_batch: int) -> Workload:
    """Make a workload of `returned`, the result of the user's function.

    From a Dataset it takes `batch` samples, or `usual_batch` if the config gives no `batch`.
    """
    has_right_length = isinstance(returned, tuple) and len(returned) in (2, 3)
    if not has_right_length or not isinstance(returned[0], nn.Module):
        raise RigError(
            f"{name} must return (module, inputs) or (module, inputs, loss), not {returned!r:.80}"
        )
    module, inputs = returned[:2]
    loss = returned[2] if len(returned) == 3 else None

    data = _datasets_in(inputs)
    if data:
        inputs = _first_batch(name, data[0], batch, usual_batch)
    args, kwargs = split_inputs(inputs)
    work = Workload(name, module, args, kwargs, data=data)
    if data:
        note = "every step uses the first batch of its data, so no time includes loading"
        work = replace(work, described=replace(work.batch_description, notes=(note,)))

    if loss is None:
        _require_forward_takes_inputs(work)
        return replace(work, criterion=OwnLossOrProjection(has_labels=bool(label_arguments(work))))
    if _count_required_arguments(loss) == 2:
        return _split_off_targets(work, loss)
    return replace(work, criterion=lambda output, _: loss(output))


def with_batch(work: Workload, batch: Any) -> Workload:
    """Return `work` on another batch of its data, which is taken apart as the first one was."""
    args, kwargs = split_inputs(batch)
    on_batch = work.with_inputs((args, kwargs, None))
    return on_batch if work.targets is None else _split_off_targets(on_batch, work.criterion)


def reshaped(work: Workload, shape: tuple[int, ...]) -> Workload:
    """Return `work` with samples of `shape` in its first input, and in every tensor shaped like it.

    The new values are drawn from the old ones, so dtypes and ranges stay valid. The same indices
    are drawn from each tensor, so a token keeps its label.
    """
    tensors = [*work.tensors.values(), *named_tensors(work.targets).values()]
    first = tensors[0]
    if any(tensor.shape != first.shape and tensor.ndim > 1 for tensor in tensors):
        raise RigError(
            f"{work.name} has input tensors of several shapes, and `input_shape` gives only one. "
            "Give its function a parameter, and set that with `model_args`."
        )

    indices = torch.randint(first.numel(), (len(first), *shape))

    def resample(_: str, tensor: Tensor) -> Tensor:
        return tensor.flatten()[indices] if tensor.shape == first.shape else tensor

    args, kwargs, targets = map_tensors(resample, work.all_inputs)
    return replace(work, args=args, kwargs=kwargs, targets=targets)


def forward_signature(module: nn.Module) -> inspect.Signature:
    """Return `forward`'s signature. A TorchScript module has none, and may take any arguments."""
    try:
        return inspect.signature(module.forward)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def label_arguments(work: Workload) -> list[str]:
    """Return the names under which `forward` is given labels. Its first argument is never one."""
    parameter_names = list(forward_signature(work.module).parameters)
    positional_names = parameter_names[1 : len(work.args)]
    return [name for name in (*positional_names, *work.kwargs) if name in LABEL_NAMES]


def _datasets_in(inputs: Any) -> tuple[Any, ...]:
    """Return the training data and then any held-out data, or nothing if `inputs` are one batch."""
    if isinstance(inputs, Mapping) and _is_data(inputs.get("train")):
        for name in HELD_OUT_NAMES:
            if name in inputs:
                return inputs["train"], inputs[name]
        return (inputs["train"],)
    return (inputs,) if _is_data(inputs) else ()


def _is_data(inputs: Any) -> bool:
    """Say whether `inputs` is a DataLoader or a dataset, which may be torch's or Hugging Face's."""
    from_datasets = type(inputs).__module__.partition(".")[0] == "datasets"
    return from_datasets or isinstance(inputs, Dataset | DataLoader)


def _first_batch(name: str, data: Any, batch: int | None, usual_batch: int) -> Any:
    """Return the one batch on which every step runs, so that no timing includes the loader."""
    loader = data
    if not isinstance(data, DataLoader):
        loader = DataLoader(data, batch or usual_batch)
    elif batch and data.batch_size not in (None, batch):  # with None, it makes batches its own way
        loader = DataLoader(data.dataset, batch, collate_fn=data.collate_fn)
    try:
        return next(iter(loader))
    except StopIteration:
        raise RigError(f"{name}: its data gives no batch.") from None


def _split_off_targets(work: Workload, loss: Callable[[Any, Any], Tensor]) -> Workload:
    """Take the targets for `loss(output, targets)` out of the inputs: the last, or the labels."""
    if len(work.args) > 1:
        return replace(work, args=work.args[:-1], targets=work.args[-1], criterion=loss)
    kwargs = dict(work.kwargs)
    for name in LABEL_NAMES:
        if name in kwargs:
            targets = kwargs.pop(name)
            return replace(work, kwargs=kwargs, targets=targets, criterion=loss)
    raise RigError(
        f"{work.name}: its loss takes targets, so the inputs must be a tuple that ends with them, "
        "or a dict with `labels`."
    )


def own_loss(output: Any, *, has_labels: bool) -> Tensor | None:
    """Return the loss that the model computed itself, or None if it computed none.

    That is a scalar output, the output's `loss`, or the one scalar in a tuple such as (logits,
    loss).
    """
    if isinstance(output, Tensor):
        return output if output.ndim == 0 else None
    if isinstance(output, tuple | list) and not hasattr(output, "loss"):
        # Without labels, a scalar beside other outputs is more likely an auxiliary loss.
        scalars = [item for item in output if isinstance(item, Tensor) and item.ndim == 0]
        return scalars[0] if has_labels and len(scalars) == 1 else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return loss if isinstance(loss, Tensor) and loss.ndim == 0 else None


@dataclass(frozen=True)
class OwnLossOrProjection:
    """The criterion where the user gave no loss: the model's own, or else a random projection."""

    has_labels: bool

    def __call__(self, output: Any, targets: Any) -> Tensor:
        loss = own_loss(output, has_labels=self.has_labels)
        return projection(output, targets) if loss is None else loss


def has_real_loss(work: Workload, output: Any) -> bool:
    """False if the loss is only our random projection, which depends on the batch's size."""
    if isinstance(work.criterion, OwnLossOrProjection):
        return own_loss(output, has_labels=work.criterion.has_labels) is not None
    return work.criterion is not projection


def _require_forward_takes_inputs(work: Workload) -> None:
    try:
        forward_signature(work.module).bind(*work.args, **work.kwargs)
    except TypeError as error:
        raise RigError(
            f"{work.name}: its forward does not take its inputs ({error}). If the last of them are "
            "targets, also return a loss(output, targets)."
        ) from None


def _count_required_arguments(loss: Callable[..., Any]) -> int:
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    except ValueError:  # one of torch's C++ functions, such as torch.sum
        return 1
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return sum(
        parameter.kind in positional and parameter.default is parameter.empty
        for parameter in signature.parameters.values()
    )
