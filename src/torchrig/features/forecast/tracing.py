"""Traces one forward and backward pass on fake tensors: its operators and memory lifetimes."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.core.flop_rules import Gemm
from torchrig.features.forecast import autocast, operator_costs
from torchrig.features.forecast.equal_blocks import EqualBlocks, UnequalBlocks
from torchrig.features.forecast.experts import keep_one_expert, stacked_experts
from torchrig.features.forecast.gpu_operators import gpu_operators, training
from torchrig.features.parallel.graph import CannotSplit
from torchrig.models import workload
from torchrig.models.batch import map_inputs
from torchrig.models.blocks import repeated_blocks
from torchrig.models.fake_tensors import FakeTensorRunner
from torchrig.models.functional_module import FunctionalModule, plain_name
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.models.recomputation import RecomputationTracker
from torchrig.models.workload import Workload
from torchrig.torch_internals.tensors import storage_id


class StorageAccess(NamedTuple):
    """One operator's read or write of a storage."""

    storage: int  # an index into the trace's storages
    bytes: int


@dataclass
class Storage:
    """One allocation, which all views of a tensor share."""

    bytes: int
    born: int = -1  # the index of the operator that made it, or -1 for weights and inputs
    freed: float = math.inf  # the first operator that ran after it was freed
    weight: str | None = None  # the name of the parameter that it is
    gradient_of: int | None = None  # the storage of the parameter whose gradient it is
    is_trained: bool = False


@dataclass
class TracedOperator:
    name: str
    module: str
    origin: int  # its own index, or in backward that of the forward operator it differentiates
    inputs: list[int]  # storages
    reads: list[StorageAccess]
    writes: list[StorageAccess]
    gemms: list[Gemm]
    attention_flops: int
    attention_share: float  # what its kernel really computes, as a multiple of attention_flops
    has_rule: bool
    is_replay: bool  # its FLOPs are recomputation, as under the model's own checkpointing


@dataclass
class FakeTrace:
    batch: int
    operators: list[TracedOperator] = field(default_factory=list)  # views are left out
    storages: list[Storage] = field(default_factory=list)
    backward_from: int = 0
    blocks: list[str] = field(default_factory=list)  # the repeated modules, in order
    guessing: dict[str, str] = field(
        default_factory=dict
    )  # by module: an operator given made-up values
    repeats: dict[str, int] = field(default_factory=dict)  # of a block that stands for equal ones
    experts: dict[str, int] = field(default_factory=dict)  # of each stack, traced as one of them

    def experts_at(self, name: str) -> int:
        """The experts of the stack that a module or a weight is in, or else 0."""
        return next((n for at, n in self.experts.items() if f"{name}.".startswith(f"{at}.")), 0)


def marking_batches(work: Workload) -> Iterator[int]:
    """Batch sizes to trace with: primes that divide no other size in the model.

    A size in the trace that is a multiple of such a prime must come from the batch.
    """
    tensors = [*work.module.parameters(), *work.module.buffers()]
    sizes = [size for t in tensors for size in t.shape]
    sizes += [size for shape in work.sample_shapes.values() for size in shape]
    primes = (n for n in itertools.count(53) if all(n % d for d in range(2, n)))
    return (prime for prime in primes if all(size % prime for size in sizes if size))


def trace(work: Workload, batch: int, dtype: torch.dtype, *, on_gpu: bool) -> FakeTrace:
    """Trace one step of `work` at the given batch size. The module is left as it was."""
    experts = stacked_experts(work)
    try:
        with suppress(UnequalBlocks):
            return _trace(work, batch, dtype, on_gpu, experts, skips_equal_blocks=True)
        return _trace(work, batch, dtype, on_gpu, experts, skips_equal_blocks=False)
    except CannotSplit:  # its experts are called in some other way, and are traced as they are
        return _trace(work, batch, dtype, on_gpu, {}, skips_equal_blocks=False)


def _trace(
    work: Workload,
    batch: int,
    dtype: torch.dtype,
    on_gpu: bool,
    experts: dict[str, int],
    *,
    skips_equal_blocks: bool,
) -> FakeTrace:
    builder, model = _TraceBuilder(batch), FunctionalModule(work.module)
    equal = EqualBlocks(model, lambda: len(builder.trace.operators)) if skips_equal_blocks else None
    skipped = tuple(f"{name}." for name in equal.skipped) if equal else ()
    experts = {name: count for name, count in experts.items() if not name.startswith(skipped)}
    work = builder.inputs(work, dtype)
    traced = [name for name in model.modules if not name.startswith(skipped)]
    arounds = {name: partial(builder.within, name, equal) for name in traced}
    try:
        with (
            model.with_tensor_copies("", partial(builder.fake_copy, dtype), lazily=False),
            model.intercepted(arounds),
            training(work.module),
            gpu_operators(work.module) if on_gpu else nullcontext(),
            torch.enable_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            keep_one_expert(work.module, experts)
            weights = {plain_name(name): weight for name, weight in work.module.named_parameters()}
            builder.step(
                work, {n: w for n, w in weights.items() if not n.startswith(skipped)}, dtype
            )
            is_used = any(w.grad is not None for n, w in weights.items() if n.startswith(skipped))
    finally:
        workload.forget_projections()
    calls = Counter({model.modules[name]: count for name, count in builder.calls.items()})
    blocks = set(repeated_blocks(work.module, calls, frozen_too=True))
    found = builder.trace
    found.blocks = [
        n for n in builder.calls if model.modules[n] in blocks and f"{n}." not in skipped
    ]
    found.experts = {plain_name(name): count for name, count in experts.items()}
    if equal and equal.repeated:
        if is_used or builder.has_backward_in_forward or equal.repeated not in found.blocks:
            raise UnequalBlocks
        found.repeats[equal.repeated] = 1 + len(skipped)
    return found


class _TraceBuilder:
    def __init__(self, batch: int) -> None:
        self.trace, self.calls = FakeTrace(batch), Counter[str]()
        self._runner, self._modules = FakeTensorRunner(), [""]
        self._alive: dict[int, int] = {}  # maps a storage's id to its index in the trace
        self._by_sequence: dict[int, int] = {}  # maps an autograd node to its operator's index
        self._origin: int | None = None  # None until backward begins
        self._recomputation = RecomputationTracker()
        self._is_done = False
        self.has_backward_in_forward = False  # as a gradient penalty has

    def inputs(self, work: Workload, dtype: torch.dtype) -> Workload:
        """The workload with its inputs at the trace's batch size. Floating inputs become fake."""

        def without_values(path: str, tensor: Tensor) -> Tensor:
            follows_batch = path in work.batch_description.dims and tensor.is_floating_point()
            return tensor.to("meta") if follows_batch else tensor

        work = work.with_inputs(map_inputs(without_values, work.all_inputs))
        work = work.resized(self.trace.batch)
        return work.with_inputs(map_inputs(partial(self.fake_copy, dtype), work.all_inputs))

    def fake_copy(self, dtype: torch.dtype, _: str, tensor: Tensor) -> Tensor:
        return self._runner.copy(tensor, dtype)

    def within(
        self, name: str, equal: EqualBlocks | None, call: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._origin is None:
            self.calls[name] += 1
        self._modules.append(name)
        try:
            return equal.call(name, call, args, kwargs) if equal else call(*args, **kwargs)
        finally:
            self._modules.pop()

    def step(self, work: Workload, parameters: dict[str, Tensor], dtype: torch.dtype) -> None:
        storages = self.trace.storages
        for name, parameter in parameters.items():
            storage = storages[self._storage_index(parameter)]
            storage.weight, storage.is_trained = name, parameter.requires_grad
        recorder = OperatorRecorder(self._add_operator, self._run_operator, eager=True)
        with self._recomputation.watching(), recorder:
            with autocast.in_forward(dtype):
                loss = work.loss(work.forward())
            if not loss.requires_grad:
                raise RigError(f"{work.name} has nothing to train: no weight reaches its loss.")
            self.trace.backward_from = len(self.trace.operators)
            self._origin = self.trace.backward_from - 1
            with autocast.in_backward(dtype):
                loss.backward()
        for parameter in parameters.values():
            if parameter.grad is not None:
                storages[self._storage_index(parameter.grad)].gradient_of = self._storage_index(
                    parameter
                )
        self._is_done = True

    def _run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace == "prim":
            return func(*args, **kwargs)
        result, is_guess = self._runner.run(func, args, kwargs)
        if is_guess:
            self.trace.guessing.setdefault(self._modules[-1], str(func))
        return result

    def _add_operator(self, call: OperatorCall) -> None:
        func, operators = call.func, self.trace.operators
        if func.namespace == "prim":
            return
        name = call.name if func.namespace == "aten" else func.name()
        given = call.inputs
        inputs = [self._storage_index(tensor) for tensor in given]
        writes = [self._access(tensor, born=len(operators)) for tensor in call.outputs]
        if name in operator_costs.KEEP_UNREDUCED:
            self.trace.storages[writes[0].storage].bytes = call.args[0].nbytes
        origin = self._note_origin(call)
        gemms = operator_costs.gemms(func, call.args)
        attention_flops, attention_share = operator_costs.attention_flops(func, call.args)
        flops = attention_flops + sum(gemm.flops for gemm in gemms)
        is_replay = self._recomputation.is_recomputed(call, flops, gemms)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or name in operator_costs.FREE or not writes:
            return
        module = self._modules[-1] if self._origin is None else operators[origin].module
        operators.append(
            TracedOperator(
                name,
                module,
                origin,
                inputs,
                [self._access(tensor) for tensor in operator_costs.moved(name, given)],
                writes,
                gemms,
                attention_flops,
                attention_share,
                operator_costs.has_rule(func, name),
                is_replay,
            )
        )

    def _note_origin(self, call: OperatorCall) -> int:
        """The index of this operator, or in backward of the forward one that it differentiates.

        Views are not recorded, so a view's backward is assigned to the operator that followed the
        view.
        """
        here = len(self.trace.operators)
        if self._origin is None:
            self._by_sequence.setdefault(call.forward_node, here)
            self.has_backward_in_forward |= call.backward_node is not None
            return here
        if (node := call.backward_node) is not None:
            last = self.trace.backward_from - 1
            self._origin = min(self._by_sequence.get(node, self._origin), last)
        return self._origin

    def _access(self, tensor: Tensor, born: int = -1) -> StorageAccess:
        index = self._storage_index(tensor, born)
        return StorageAccess(
            index, min(tensor.numel() * tensor.itemsize, self.trace.storages[index].bytes)
        )

    def _storage_index(self, tensor: Tensor, born: int = -1) -> int:
        if tensor.layout != torch.strided:
            raise RigError("Sparse and nested tensors have no fixed size, so cannot be forecast.")
        storage = tensor.untyped_storage()
        if (address := storage_id(storage)) not in self._alive:
            self._alive[address] = len(self.trace.storages)
            self.trace.storages.append(Storage(storage.nbytes(), born))
            weakref.finalize(storage, self._free, address)
        return self._alive[address]

    def _free(self, address: int) -> None:
        index = self._alive.pop(address)
        if not self._is_done:
            self.trace.storages[index].freed = len(self.trace.operators)
