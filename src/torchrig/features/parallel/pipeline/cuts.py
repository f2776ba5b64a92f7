"""Finds the tensors that one pipeline stage must send to the next.

A stage runs the model's own forward. The module calls that returned before its first cut are
skipped, and their outputs are either received or, if nothing later needs them, zeros. The code
between those calls runs as it is written, so masks, positions and labels never have to travel.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from torchrig.features.parallel.graph import CannotSplit, Graph, ModuleCall, TensorId


class Value(NamedTuple):
    """One output of one call, as it was when the call returned."""

    position: int
    path: str


Read = tuple[TensorId, int]  # a tensor, as it was when that operator began


class Cuts:
    """A cut is the position of the last call before it, and 0 is the start of the model."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.by_position = {call.position: call for call in graph.calls}
        self._weighted = graph.downstream_of(set(graph.parameters))
        self._skippable = {call for call in graph.calls if self._is_skippable(call)}
        self.skipped, self.crossing = cache(self._skipped), cache(self._crossing)

    def fresh_outputs(self, call: ModuleCall) -> dict[str, TensorId]:
        """The outputs that `call` created or changed, without inputs that it only passes on."""
        return {
            path: tensor
            for path, tensor in call.outputs.items()
            if any(source >= call.start for source in self.graph.sources(tensor, call.end))
        }

    def loss_outputs(self) -> list[str]:
        """The paths of the model's outputs that its loss reads."""
        graph = self.graph
        read = {tensor for op in graph.operators[graph.root.end :] for tensor in op.reads}
        return [
            path for path, tensor in graph.root.outputs.items() if tensor in {*read, graph.loss}
        ]

    def parameters_used(self, start: int, end: int | None) -> set[str]:
        """The parameters that the stage between two cuts reads to compute its outputs."""
        graph = self.graph
        reads = [(graph.loss, len(graph.operators))]
        if end is not None:
            calls = [(self.by_position[position], path) for position, path in self.crossing(end)]
            reads = [(call.outputs[path], call.end) for call, path in calls]
        operators, _ = self._walk(reads, start)
        tensors = {tensor for index in operators for tensor in graph.operators[index].reads}
        return {graph.parameters[tensor] for tensor in tensors & graph.parameters.keys()}

    def _skipped(self, cut: int) -> list[ModuleCall]:
        """The outermost calls before `cut` whose outputs depend on weights."""
        skipped, hidden = [], set[ModuleCall | None]()
        for call in self.graph.calls:
            if call.parent in hidden:
                hidden.add(call)
            elif call.position <= cut and call in self._skippable:
                skipped.append(call)
                hidden.add(call)
        return skipped

    def _crossing(self, cut: int) -> list[Value]:
        graph, skipped = self.graph, self.skipped(cut)
        reads = [(graph.loss, len(graph.operators))]
        for index, operator in enumerate(graph.operators):
            if operator.is_data_dependent and not any(
                call.start <= index < call.end for call in skipped
            ):
                reads += [(tensor, index) for tensor in operator.reads]
        return sorted(self._walk(reads, cut)[1])

    def _walk(self, reads: Iterable[Read], cut: int) -> tuple[set[int], set[Value]]:
        """Walk the graph back from `reads`, stopping at the outputs of skipped calls.

        Gives the operators on the way, and those outputs.
        """
        graph, skipped = self.graph, self.skipped(cut)
        inside = {index: call for call in skipped for index in range(call.start, call.end)}
        returned: dict[TensorId, list[tuple[ModuleCall, str]]] = {}
        for call in skipped:
            for path, tensor in self.fresh_outputs(call).items():
                returned.setdefault(tensor, []).append((call, path))
        operators, values, pending = set[int](), set[Value](), list(reads)
        while pending:
            tensor, at = pending.pop()
            sources = graph.sources(tensor, at)
            if earlier := [pair for pair in returned.get(tensor, []) if pair[0].end <= at]:
                call, path = earlier[-1]
                values.add(Value(call.position, path))
                sources = graph.mutations(tensor, call.end, at)
            for index in set(sources) - operators:
                if index in inside:
                    raise CannotSplit(
                        f"{inside[index].name} keeps a tensor that is used later, such as an "
                        "auxiliary loss or a cache, and does not return it"
                    )
                operators.add(index)
                pending += [(read, index) for read in graph.operators[index].reads]
        return operators, values

    def _is_skippable(self, call: ModuleCall) -> bool:
        fresh = self.fresh_outputs(call)
        handed_on = {tensor for path, tensor in call.outputs.items() if path not in fresh}
        sources = [s for tensor in fresh.values() for s in self.graph.sources(tensor, call.end)]
        return any(self._weighted[s] for s in sources) and handed_on <= set(call.inputs.values())
