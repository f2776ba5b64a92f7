"""Records one real forward pass: its operators, its module calls, and the tensors between them.

Pipelines use the graph to find what crosses a cut, and tensor parallelism to check a plan. The
model's own Python runs, so nothing about the model needs to be traceable.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.models.functional_module import FunctionalModule
from torchrig.models.operator_recorder import OperatorCall, OperatorRecorder
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.workload import Workload

TensorId = int  # counts tensors in the order in which they were first seen


class CannotSplit(Exception):
    """This model cannot be split as asked, so it is skipped. A bad config is a RigError instead."""


@dataclass(frozen=True)
class GraphOperator:
    reads: list[TensorId]
    is_data_dependent: bool  # Python sees its result, as with `.item()`, and may branch on it


@dataclass(eq=False)
class ModuleCall:
    """One call of a module, which ran the operators from `start` up to `end`.

    `start` and `end` are indices of operators. `position` is another count: it numbers the module
    calls from 1, in the order in which they returned. Inputs and outputs are keyed by their paths
    within the arguments and the result.
    """

    name: str
    parent: "ModuleCall | None"
    start: int
    inputs: dict[str, TensorId]
    first_position: int  # the lowest position among this call and the calls inside it
    end: int = -1
    position: int = -1
    outputs: dict[str, TensorId] = field(default_factory=dict)
    template: Any = None  # its output, with tensors on the meta device


class Graph:
    """The data flow of one forward pass and its loss. Operators are known by their index."""

    def __init__(self, work: Workload) -> None:
        builder = _GraphBuilder()
        self.parameters = {
            builder.tensor_id(weight): name for name, weight in work.module.named_parameters()
        }
        self.inputs = {builder.tensor_id(tensor) for tensor in work.tensors.values()}

        model = FunctionalModule(work.module)
        wrappers = {name: partial(builder.record_call, name) for name in model.modules}
        recorder = OperatorRecorder(builder.add_operator, eager=True)
        with torch.enable_grad(), model.intercepted(wrappers), recorder:
            self.loss = builder.tensor_id(work.loss(work.forward()))

        self.operators = builder.operators
        self.calls = builder.calls  # in the order in which they began
        self.root = self.calls[0]  # the call of the whole model
        self.wants_gradient = [tensor.requires_grad for tensor in builder.tensors]  # by TensorId
        self._creators = builder.creators
        self._mutations = [builder.mutations[_memory_key(tensor)] for tensor in builder.tensors]

    def creator(self, tensor: TensorId) -> int | None:
        """The operator that made `tensor`, or None for a weight, a buffer or an input."""
        return self._creators.get(tensor)

    def mutations(self, tensor: TensorId, start: int = 0, end: int | None = None) -> list[int]:
        """The operators from `start` to `end` that wrote to `tensor`'s memory, through any view."""
        if end is None:
            end = len(self.operators)
        return [index for index in self._mutations[tensor] if start <= index < end]

    def sources(self, tensor: TensorId, before: int) -> list[int]:
        """The operators that created `tensor`, or changed it before operator `before` began."""
        creator = self.creator(tensor)
        mutations = self.mutations(tensor, end=before)
        return mutations if creator is None else [creator, *mutations]

    def downstream_of(self, tensors: set[TensorId]) -> list[bool]:
        """For each operator, whether its result depends on any of `tensors`."""
        is_downstream: list[bool] = []

        def depends(tensor: TensorId, reader: int) -> bool:
            if tensor in tensors:
                return True
            return any(is_downstream[source] for source in self.sources(tensor, before=reader))

        for index, operator in enumerate(self.operators):
            is_downstream.append(any(depends(tensor, index) for tensor in operator.reads))
        return is_downstream


class _GraphBuilder:
    """Collects the operators and module calls while the model runs."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # kept alive, so that no two share an id()
        self.operators: list[GraphOperator] = []
        self.calls: list[ModuleCall] = []
        self.creators: dict[TensorId, int] = {}
        self.mutations: dict[Any, list[int]] = defaultdict(list)  # by `_memory_key`
        self._tensor_ids: dict[int, TensorId] = {}  # by Python's id()
        self._current_call: ModuleCall | None = None
        self._returned_calls = 0

    def tensor_id(self, tensor: Tensor) -> TensorId:
        if id(tensor) not in self._tensor_ids:
            self._tensor_ids[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._tensor_ids[id(tensor)]

    def record_call(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run the `forward` of module `name`, and record the call."""
        call = ModuleCall(
            name=name,
            parent=self._current_call,
            start=len(self.operators),
            inputs=self._tensor_ids_in((args, kwargs)),
            first_position=self._returned_calls + 1,
        )
        self.calls.append(call)

        self._current_call = call
        output = forward(*args, **kwargs)
        self._current_call = call.parent
        self._returned_calls += 1

        call.end = len(self.operators)
        call.position = self._returned_calls
        call.outputs = self._tensor_ids_in(output)
        call.template = map_tensors(_to_meta, output)
        return output

    def add_operator(self, call: OperatorCall) -> None:
        reads = [self.tensor_id(tensor) for tensor in call.inputs]
        outputs = call.outputs
        if not reads and any(tensor.is_meta for tensor in outputs):
            return  # this is not the model's operator, but `record_call` making a template

        index = len(self.operators)
        for tensor in call.written:
            self.mutations[_memory_key(tensor)].append(index)
        for tensor in outputs:
            if id(tensor) not in self._tensor_ids:
                self.creators[self.tensor_id(tensor)] = index

        returns_number = isinstance(call.result, int | float)
        has_dynamic_shape = torch.Tag.dynamic_output_shape in call.func.tags
        is_data_dependent = returns_number or has_dynamic_shape
        self.operators.append(GraphOperator(reads, is_data_dependent))

    def _tensor_ids_in(self, value: Any) -> dict[str, TensorId]:
        return {path: self.tensor_id(tensor) for path, tensor in named_tensors(value).items()}


def _memory_key(tensor: Tensor) -> Any:
    """Return a key that all views of one tensor share. A sparse tensor has no single storage."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _to_meta(_: str, tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
