"""Runs operators on fake tensors, which have shapes and no values.

Small tensors of integers stay real, since masks and positions decide which code runs. Where the
code asks for a value that only real weights could give, such as a router's choice of experts, it
gets a random one, and the operator is reported as a guess.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torchrig.core.errors import RigError
from torchrig.models.batch_probe import ProbeDevice
from torchrig.models.operator_recorder import OperatorRecorder
from torchrig.models.pytree import map_tensors
from torchrig.torch_internals import tensors as internals
from torchrig.torch_internals.dispatch import (
    map_leaves,
    operator_name,
    tensors_in,
    written_arguments,
)

_MAX_REAL_ELEMENTS = 2**24  # a larger tensor is always fake
# These return indices that later code may branch on, such as a router's choice of experts.
_CHOOSING_OPERATORS = frozenset({"topk", "argmax", "argmin", "sort", "max", "min", "multinomial"})
# A single boolean from one of these is guessed to be true, for the reason that `_random_if_fake`
# gives. `mul` is here because it is the last operator of `isfinite`.
_CONJUNCTIONS = frozenset({"all", "mul", "logical_and", "bitwise_and"})
_READS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class FakeTensorRunner:
    """Runs each operator on fake or real tensors, and remembers which values it has made up."""

    def __init__(self) -> None:
        self._mode = internals.new_fake_mode()
        self._guessed = WeakIdKeyDictionary()  # the storages of real tensors with made-up values
        self._conjunctions = WeakIdKeyDictionary()  # the storages that _CONJUNCTIONS returned
        self._generator = torch.Generator().manual_seed(0)

    def fake(self, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        with self._mode:
            return torch.empty_strided(like.shape, like.stride(), dtype=dtype or like.dtype)

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Return a fake copy of a floating tensor, and a real copy on the CPU of any other."""
        if tensor.is_floating_point():
            return self.fake(tensor, dtype)
        if tensor.is_meta:
            return torch.zeros_like(tensor, device="cpu")
        return tensor.to("cpu", copy=True)

    def as_probe_device(self) -> ProbeDevice:
        """Return the device on which the batch probe runs a model that has no weights."""

        def convert(value: Any) -> Any:
            return map_tensors(lambda _, tensor: self.copy(tensor), value)

        def run_operator(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result, _ = self.run(func, args, kwargs)
            return result

        context = partial(OperatorRecorder, on_call=lambda _: None, run_operator=run_operator)
        return ProbeDevice(convert, context, has_values=False)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
        """Run one operator. Return its result, and whether the operator read made-up values."""
        inputs = tensors_in((args, kwargs))
        if not any(map(internals.is_fake, inputs)):
            return self._run_on_real(func, args, kwargs, inputs)
        try:
            result = self._run_on_fakes(func, args, kwargs)
        except internals.needs_values_errors():
            return self._run_on_random(func, args, kwargs), True  # the random values are a guess

        name = operator_name(func)
        if name in _CONJUNCTIONS and result.dtype == torch.bool:
            self._conjunctions[result.untyped_storage()] = True

        is_in_place = written_arguments(func) and isinstance(args[0], Tensor)
        if is_in_place:
            if not internals.is_fake(args[0]):
                # A real tensor should have received fake values, so those that it holds are wrong.
                self._mark_guessed(args[0])
                return args[0], False
        elif name in _CHOOSING_OPERATORS and _are_small(inputs) and _has_indices(result):
            # Made-up indices count as a guess only once a later operator reads their values.
            return self._run_on_random(func, args, kwargs), False
        return result, False

    def _run_on_real(
        self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> tuple[Any, bool]:
        """Run an operator whose inputs are all real, and return the same pair as `run`.

        A result that `_stays_real` rejects becomes fake, unless the operator reads values, makes a
        view or writes in place.
        """
        reads_values = any(tag in func.tags for tag in _READS_VALUES)
        has_guessed_input = any(tensor.untyped_storage() in self._guessed for tensor in inputs)
        must_stay_real = reads_values or func.is_view or written_arguments(func)
        if not must_stay_real:
            fake_result = self._run_on_fakes(func, args, kwargs)
            if not all(map(_stays_real, tensors_in(fake_result))):
                return fake_result, False

        result = func(*args, **kwargs)
        if has_guessed_input:
            self._mark_guessed(result)
        # `index` is tagged as reading values because of boolean masks. It is not reported.
        reads_guess = reads_values and has_guessed_input and operator_name(func) != "index"
        return result, reads_guess

    def _run_on_fakes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            with self._mode:
                if operator_name(func) == "grouped_mm" and args[0].itemsize > 2:
                    return _grouped_mm_result(*args, **kwargs)
                return func(*args, **kwargs)
        except internals.no_fake_kernel_errors():
            raise RigError(
                f"{func} cannot run on fake tensors. Give it a shape rule with "
                "torch.library.register_fake."
            ) from None

    def _run_on_random(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator that needs values, with random ones in place of its fake inputs."""
        if not _are_small(tensors_in((args, kwargs))):
            raise RigError(f"The shapes after {func} depend on the values of a large tensor.")
        args, kwargs = map_leaves(self._random_if_fake, (args, kwargs))
        result = map_leaves(self._fake_if_floating, func(*args, **kwargs))
        self._mark_guessed(result)
        return result

    def _mark_guessed(self, result: Any) -> None:
        for tensor in tensors_in(result):
            self._guessed[tensor.untyped_storage()] = True

    def _random_if_fake(self, like: Any) -> Any:
        """Return a real tensor with random values, in place of a fake one.

        A single boolean is usually a check for NaN, which should pass. So it is true if it comes
        from a conjunction, as in `isfinite(x).all()`, and else false, as in `isnan(x).any()`.
        """
        if not internals.is_fake(like):
            return like
        values = torch.rand(like.shape, generator=self._generator)
        if like.is_floating_point():
            return values.to(like.dtype)
        if like.numel() > 1:
            return values.round().to(like.dtype)
        is_conjunction = like.untyped_storage() in self._conjunctions
        return torch.full(like.shape, is_conjunction, dtype=like.dtype)

    def _fake_if_floating(self, value: Any) -> Any:
        is_floating = isinstance(value, Tensor) and value.is_floating_point()
        return self.fake(value) if is_floating else value


def _grouped_mm_result(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """Return an empty result for `grouped_mm`.

    The real kernel takes float32, but torch's fake kernel refuses it.
    """
    rows = left.shape[-2]
    columns = right.shape[-1]
    if left.ndim != right.ndim:  # the groups are concatenated along the rows or the columns
        return left.new_empty(rows, columns)
    groups = len(left) if offs is None else len(offs)
    return left.new_empty(groups, rows, columns)


def _stays_real(tensor: Tensor) -> bool:
    """Say whether it is a single floating number, or a small tensor of another dtype."""
    return tensor.numel() <= (1 if tensor.is_floating_point() else _MAX_REAL_ELEMENTS)


def _are_small(tensors: list[Tensor]) -> bool:
    return all(tensor.numel() <= _MAX_REAL_ELEMENTS for tensor in tensors)


def _has_indices(result: Any) -> bool:
    return any(tensor.dtype == torch.int64 for tensor in tensors_in(result))
