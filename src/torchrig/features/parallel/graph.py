"""Records one real forward pass: its operators, its module calls, and the tensors between them.

The model's own Python runs, so nothing about it needs to be traceable.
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
    """One call of a module, which ran the operators from `start` up to `end`."""

    name: str
    parent: "ModuleCall | None"
    start: int
    inputs: dict[str, TensorId]
    first_position: int  # the position of the first call that returned after this one began
    end: int = -1
    position: int = -1  # its number among all calls, in the order in which they returned
    outputs: dict[str, TensorId] = field(default_factory=dict)
    template: Any = None  # its output, with tensors on the meta device


class Graph:
    """The data flow of one forward pass and its loss. Operators are known by their index."""

    def __init__(self, work: Workload) -> None:
        builder = _GraphBuilder()
        self.parameters = {builder.id_of(p): name for name, p in work.module.named_parameters()}
        self.inputs = {builder.id_of(tensor) for tensor in work.tensors.values()}
        model = FunctionalModule(work.module)
        arounds = {name: partial(builder.around, name) for name in model.modules}
        recorder = OperatorRecorder(builder.add_operator, eager=True)
        with torch.enable_grad(), model.intercepted(arounds), recorder:
            self.loss = builder.id_of(work.loss(work.forward()))
        self.operators, self.calls = builder.operators, builder.calls  # in the order of entry
        self.root = self.calls[0]
        self.wants_gradient = [tensor.requires_grad for tensor in builder.tensors]
        self._creator = builder.creator
        self._mutations = [builder.mutations[_memory_of(tensor)] for tensor in builder.tensors]

    def creator(self, tensor: TensorId) -> int | None:
        """The operator that made `tensor`, or None for a weight, a buffer or an input."""
        return self._creator.get(tensor)

    def mutations(self, tensor: TensorId, start: int = 0, end: int | None = None) -> list[int]:
        """The operators from `start` to `end` that wrote to `tensor`'s memory, through any view."""
        end = len(self.operators) if end is None else end
        return [index for index in self._mutations[tensor] if start <= index < end]

    def sources(self, tensor: TensorId, before: int) -> list[int]:
        """The operators that created `tensor`, or changed it before operator `before` began."""
        creator, mutations = self.creator(tensor), self.mutations(tensor, end=before)
        return mutations if creator is None else [creator, *mutations]

    def downstream_of(self, tensors: set[TensorId]) -> list[bool]:
        """For each operator, whether its result depends on any of `tensors`."""
        depends: list[bool] = []
        for index, operator in enumerate(self.operators):
            sources = (s for tensor in operator.reads for s in self.sources(tensor, index))
            depends.append(bool(tensors & set(operator.reads)) or any(depends[s] for s in sources))
        return depends


class _GraphBuilder:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []  # kept alive, so that no two share an id()
        self.operators: list[GraphOperator] = []
        self.calls: list[ModuleCall] = []
        self.creator: dict[TensorId, int] = {}
        self.mutations: dict[Any, list[int]] = defaultdict(list)
        self._ids: dict[int, TensorId] = {}
        self._open: ModuleCall | None = None
        self._returned = 0

    def id_of(self, tensor: Tensor) -> TensorId:
        if id(tensor) not in self._ids:
            self._ids[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._ids[id(tensor)]

    def around(self, name: str, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._ids_in((args, kwargs))
        call = ModuleCall(name, self._open, len(self.operators), inputs, self._returned + 1)
        self.calls.append(call)
        self._open = call
        output = inner(*args, **kwargs)
        self._open, self._returned = call.parent, self._returned + 1
        call.end, call.position = len(self.operators), self._returned
        call.outputs, call.template = self._ids_in(output), map_tensors(_on_meta, output)
        return output

    def add_operator(self, call: OperatorCall) -> None:
        reads, outputs = [self.id_of(tensor) for tensor in call.inputs], call.outputs
        if not reads and any(tensor.is_meta for tensor in outputs):
            return  # `around` is making a call's template
        index = len(self.operators)
        for tensor in call.written:
            self.mutations[_memory_of(tensor)].append(index)
        for tensor in outputs:
            if id(tensor) not in self._ids:
                self.creator[self.id_of(tensor)] = index
        is_number = isinstance(call.result, int | float)
        has_dynamic_shape = torch.Tag.dynamic_output_shape in call.func.tags
        self.operators.append(GraphOperator(reads, is_number or has_dynamic_shape))

    def _ids_in(self, value: Any) -> dict[str, TensorId]:
        return {path: self.id_of(tensor) for path, tensor in named_tensors(value).items()}


def _memory_of(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else id(tensor)


def _on_meta(_: str, tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
