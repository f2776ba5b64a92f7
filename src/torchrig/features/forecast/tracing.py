"""Traces one forward and backward pass on fake tensors: its operators and memory lifetimes.

Fake tensors have shapes and dtypes but no values, so a model of any size is traced in seconds. They
are freed just as real ones are, which gives each storage's lifetime.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.features.forecast import autocast, operator_costs
from torchrig.features.forecast.equal_blocks import EqualBlocks, UnequalBlocks
from torchrig.features.forecast.experts import keep_one_expert, stacked_experts
from torchrig.features.forecast.fake_trace import FakeTrace, Storage, StorageAccess, TracedOperator
from torchrig.features.forecast.gpu_operators import gpu_operators, training_mode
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

_SMALLEST_PRIME_BATCH = 53


def prime_batches(work: Workload) -> Iterator[int]:
    """Yield batch sizes to trace with: primes that divide no other size in the model.

    A size in the trace that is a multiple of such a prime must come from the batch. One trace can
    then be scaled to any other batch.
    """
    shapes = [tensor.shape for tensor in (*work.module.parameters(), *work.module.buffers())]
    sizes = set(itertools.chain(*shapes, *work.sample_shapes.values())) - {0}
    for number in itertools.count(_SMALLEST_PRIME_BATCH):
        is_prime = all(number % divisor for divisor in range(2, number))
        if is_prime and all(size % number for size in sizes):
            yield number


def trace_step(work: Workload, batch: int, dtype: torch.dtype, *, on_gpu: bool) -> FakeTrace:
    """Trace one step of `work` at the given batch size. The module is left as it was.

    There are two shortcuts, and each is given up if the model turns out not to allow it. Equal
    blocks are traced once, and a stack of experts is traced as one expert.
    """
    experts = stacked_experts(work)
    attempt = partial(_try_trace, work, batch, dtype, on_gpu=on_gpu)
    try:
        with suppress(UnequalBlocks):
            return attempt(experts=experts, skips_equal_blocks=True)
        return attempt(experts=experts, skips_equal_blocks=False)
    except CannotSplit:  # its experts are called in some other way, and are traced as they are
        return attempt(experts={}, skips_equal_blocks=False)


def _try_trace(
    work: Workload,
    batch: int,
    dtype: torch.dtype,
    *,
    on_gpu: bool,
    experts: dict[str, int],
    skips_equal_blocks: bool,
) -> FakeTrace:
    """Trace the step with the given shortcuts. `experts` has the size of each stack to shrink.

    Raises UnequalBlocks if the equal blocks cannot be skipped after all, and CannotSplit if a stack
    cannot be traced as one expert.
    """
    builder = _TraceBuilder(batch, dtype)
    trace = builder.trace
    model = FunctionalModule(work.module)
    equal_blocks = EqualBlocks(model, lambda: len(trace.operators)) if skips_equal_blocks else None
    skipped_blocks = equal_blocks.skipped if equal_blocks else []
    skipped_prefixes = tuple(f"{name}." for name in skipped_blocks)

    def is_traced(name: str) -> bool:
        return not name.startswith(skipped_prefixes)

    experts = {name: count for name, count in experts.items() if is_traced(name)}
    work = builder.fake_inputs(work)
    wrappers = {
        name: partial(builder.call_module, name, equal_blocks)
        for name in filter(is_traced, model.modules)
    }
    try:
        with (
            model.with_tensor_copies("", builder.fake_copy, lazily=False),
            model.intercepted(wrappers),
            training_mode(work.module),
            gpu_operators(work.module) if on_gpu else nullcontext(),
            torch.enable_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            keep_one_expert(work.module, experts)
            weights = {plain_name(name): weight for name, weight in work.module.named_parameters()}
            builder.run_step(work, {name: weights[name] for name in filter(is_traced, weights)})
            uses_skipped_weights = any(
                weight.grad is not None for name, weight in weights.items() if not is_traced(name)
            )
    finally:
        workload.forget_projections()

    calls_by_module = Counter({model.modules[name]: count for name, count in builder.calls.items()})
    blocks = set(repeated_blocks(work.module, calls_by_module, frozen_too=True))
    trace.blocks = [
        name
        for name in builder.calls
        if model.modules[name] in blocks and name not in skipped_blocks
    ]
    trace.experts = {plain_name(name): count for name, count in experts.items()}

    if equal_blocks and equal_blocks.representative:
        is_a_block = equal_blocks.representative in trace.blocks
        if uses_skipped_weights or builder.has_backward_in_forward or not is_a_block:
            raise UnequalBlocks
        trace.repeats[equal_blocks.representative] = 1 + len(skipped_blocks)
    return trace


class _TraceBuilder:
    """Runs the step on fake tensors, and fills `trace` with its operators and storages."""

    def __init__(self, batch: int, dtype: torch.dtype) -> None:
        self.trace = FakeTrace(batch)
        self.calls: Counter[str] = Counter()  # of each module, in the forward pass
        self.has_backward_in_forward = False  # as a gradient penalty has
        self._dtype = dtype
        self._runner = FakeTensorRunner()
        self._recomputation = RecomputationTracker()
        self._module_stack = [""]
        self._live_storages: dict[int, int] = {}  # maps a storage's id to its index in the trace
        self._operator_by_node: dict[int, int] = {}  # maps an autograd node to a forward operator
        # The forward operator that backward is now differentiating. It is None during forward.
        self._backward_origin: int | None = None
        self._is_done = False

    def fake_inputs(self, work: Workload) -> Workload:
        """Return the workload with its inputs at the trace's batch size, floating ones as fakes."""

        def drop_values(path: str, tensor: Tensor) -> Tensor:
            follows_batch = path in work.batch_description.dims and tensor.is_floating_point()
            return tensor.to("meta") if follows_batch else tensor

        # The values are dropped before the batch grows, so that growing it allocates nothing.
        without_values = work.with_inputs(map_inputs(drop_values, work.all_inputs))
        resized = without_values.resized(self.trace.batch)
        return resized.with_inputs(map_inputs(self.fake_copy, resized.all_inputs))

    def fake_copy(self, _: str, tensor: Tensor) -> Tensor:
        return self._runner.copy(tensor, self._dtype)

    def call_module(
        self,
        name: str,
        equal_blocks: EqualBlocks | None,
        forward: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run a module's `forward`, so that its operators are recorded under its name."""
        if self._backward_origin is None:
            self.calls[name] += 1
        self._module_stack.append(name)
        try:
            if equal_blocks:
                return equal_blocks.call(name, forward, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            self._module_stack.pop()

    def run_step(self, work: Workload, weights: dict[str, Tensor]) -> None:
        """Trace the forward and backward pass, and mark the `weights` and their gradients."""
        trace = self.trace
        for name, weight in weights.items():
            storage = trace.storages[self._storage_index(weight)]
            storage.weight = name
            storage.is_trained = weight.requires_grad

        recorder = OperatorRecorder(self._add_operator, self._run_operator, eager=True)
        with self._recomputation.watching(), recorder:
            with autocast.in_forward(self._dtype):
                loss = work.loss(work.forward())
            if not loss.requires_grad:
                raise RigError(f"{work.name} has nothing to train: no weight reaches its loss.")
            trace.backward_from = len(trace.operators)
            self._backward_origin = trace.backward_from - 1
            with autocast.in_backward(self._dtype):
                loss.backward()

        for weight in weights.values():
            if weight.grad is not None:
                gradient = trace.storages[self._storage_index(weight.grad)]
                gradient.gradient_of = self._storage_index(weight)
        self._is_done = True

    def _run_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operator on fake tensors, and note if values had to be made up for its result."""
        if func.namespace == "prim":
            return func(*args, **kwargs)
        result, is_guess = self._runner.run(func, args, kwargs)
        if is_guess:
            self.trace.guessing.setdefault(self._module_stack[-1], str(func))
        return result

    def _add_operator(self, call: OperatorCall) -> None:
        """Append an operator that has just run to the trace, with its reads, writes and FLOPs."""
        func = call.func
        if func.namespace == "prim":
            return
        operators = self.trace.operators
        name = call.name if func.namespace == "aten" else func.name()

        # An operator that costs nothing is left out below, but its storages and node are noted.
        input_tensors = call.inputs
        inputs = [self._storage_index(tensor) for tensor in input_tensors]
        writes = [self._access(tensor, born=len(operators)) for tensor in call.outputs]
        if name in operator_costs.KEEP_UNREDUCED:
            # With real tensors, this loss's scalar result keeps a storage of its input's size.
            self.trace.storages[writes[0].storage].bytes = call.args[0].nbytes
        origin = self._note_origin(call)

        gemms = operator_costs.gemms(func, call.args)
        attention_flops, attention_share = operator_costs.attention_flops(func, call.args)
        flops = attention_flops + sum(gemm.flops for gemm in gemms)
        is_replay = self._recomputation.is_recomputed(call, flops, gemms)

        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        if is_view or name in operator_costs.FREE or not writes:
            return
        is_forward = self._backward_origin is None
        read_tensors = operator_costs.inputs_read_in_full(name, input_tensors)
        operator = TracedOperator(
            name=name,
            module=self._module_stack[-1] if is_forward else operators[origin].module,
            origin=origin,
            inputs=inputs,
            reads=[self._access(tensor) for tensor in read_tensors],
            writes=writes,
            gemms=gemms,
            attention_flops=attention_flops,
            attention_share=attention_share,
            has_rule=operator_costs.has_rule(func, name),
            is_replay=is_replay,
        )
        operators.append(operator)

    def _note_origin(self, call: OperatorCall) -> int:
        """Return this operator's index, or in backward that of the one that it differentiates.

        Views are not recorded, so a view's backward is assigned to the operator that followed the
        view.
        """
        index = len(self.trace.operators)
        node = call.backward_node
        if self._backward_origin is None:
            self._operator_by_node.setdefault(call.forward_node, index)
            self.has_backward_in_forward |= node is not None
            return index

        if node is not None:
            origin = self._operator_by_node.get(node, self._backward_origin)
            self._backward_origin = min(origin, self.trace.backward_from - 1)
        return self._backward_origin

    def _access(self, tensor: Tensor, born: int = -1) -> StorageAccess:
        """Describe a read or a write of `tensor`. An expanded tensor moves only its storage."""
        index = self._storage_index(tensor, born)
        size = min(tensor.numel() * tensor.itemsize, self.trace.storages[index].bytes)
        return StorageAccess(index, size)

    def _storage_index(self, tensor: Tensor, born: int = -1) -> int:
        """Return the index of a tensor's storage, which is added to the trace if it is new.

        `born` is the index of the operator that made the storage, or -1 for a weight or an input.
        """
        if tensor.layout != torch.strided:
            raise RigError("Sparse and nested tensors have no fixed size, so cannot be forecast.")
        storage = tensor.untyped_storage()
        address = storage_id(storage)
        if address not in self._live_storages:
            self._live_storages[address] = len(self.trace.storages)
            self.trace.storages.append(Storage(storage.nbytes(), born))
            weakref.finalize(storage, self._note_freed, address)
        return self._live_storages[address]

    def _note_freed(self, address: int) -> None:
        index = self._live_storages.pop(address)
        if not self._is_done:
            self.trace.storages[index].freed = len(self.trace.operators)
