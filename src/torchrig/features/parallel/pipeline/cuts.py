"""Finds the tensors that one pipeline stage must send to the next.

A stage runs the model's own forward. The module calls that returned before its first cut are
skipped, and their outputs are either received or, if nothing later needs them, zeros. The code
between those calls runs as it is written, so masks, positions and labels never have to travel.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from torchrig.features.parallel.graph import CannotSplit, Graph, ModuleCall, TensorId


class Value(NamedTuple):
    """One output of one module call, as it was when the call returned."""

    position: int  # of the call
    path: str  # of the tensor within the call's output


Read = tuple[TensorId, int]  # a tensor, as it was when the operator with that index began


class Cuts:
    """Says what a stage skips, receives and uses, for any cut through one graph.

    The module calls are numbered from 1 in the order in which they return, and that number is a
    call's position. A cut is the position of the last call before it, and 0 is the model's start.

    `skipped(cut)` gives the calls that the stage after a cut skips, and `crossing(cut)` gives the
    values that it receives.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.by_position = {call.position: call for call in graph.calls}
        self._depends_on_weights = graph.downstream_of(set(graph.parameters))  # for each operator
        self._skippable = {call for call in graph.calls if self._is_skippable(call)}
        self._loss_read: Read = (graph.loss, len(graph.operators))
        self.skipped = cache(self._find_skipped)
        self.crossing = cache(self._find_crossing)

    def fresh_outputs(self, call: ModuleCall) -> dict[str, TensorId]:
        """The outputs that `call` created or changed, without inputs that it only passes on."""
        fresh = {}
        for path, tensor in call.outputs.items():
            sources = self.graph.sources(tensor, before=call.end)
            if any(source >= call.start for source in sources):
                fresh[path] = tensor
        return fresh

    def loss_outputs(self) -> list[str]:
        """The paths of the model's outputs that its loss reads, or that are the loss."""
        graph = self.graph
        needed = {graph.loss}
        for operator in graph.operators[graph.root.end :]:
            needed.update(operator.reads)
        return [path for path, tensor in graph.root.outputs.items() if tensor in needed]

    def parameters_used(self, start: int, end: int | None) -> set[str]:
        """The parameters that the stage between two cuts reads. The last stage has no `end`."""
        graph = self.graph
        stage_outputs: list[Read] = []
        if end is None:
            stage_outputs.append(self._loss_read)
        else:
            for position, path in self.crossing(end):
                call = self.by_position[position]
                stage_outputs.append((call.outputs[path], call.end))

        operators, _ = self._walk_back(stage_outputs, start)
        tensors: set[TensorId] = set()
        for index in operators:
            tensors.update(graph.operators[index].reads)
        return {graph.parameters[tensor] for tensor in tensors if tensor in graph.parameters}

    def _find_skipped(self, cut: int) -> list[ModuleCall]:
        """Return the outermost calls before `cut` whose outputs depend on weights."""
        skipped = []
        never_run: set[ModuleCall] = set()  # the skipped calls, and the calls inside them
        for call in self.graph.calls:
            if call.parent in never_run:
                never_run.add(call)
            elif call.position <= cut and call in self._skippable:
                skipped.append(call)
                never_run.add(call)
        return skipped

    def _find_crossing(self, cut: int) -> list[Value]:
        """Return the outputs of skipped calls that must be sent over `cut`.

        Those are the ones that the loss needs, and the ones that the model's Python may branch on.
        """
        skipped = self.skipped(cut)
        reads = [self._loss_read]
        for index, operator in enumerate(self.graph.operators):
            if not operator.is_data_dependent:
                continue
            if not any(call.start <= index < call.end for call in skipped):
                reads += [(tensor, index) for tensor in operator.reads]
        _, values = self._walk_back(reads, cut)
        return sorted(values)

    def _walk_back(self, reads: Iterable[Read], cut: int) -> tuple[set[int], set[Value]]:
        """Walk the graph back from `reads`, and stop at the outputs of the calls that `cut` skips.

        Return the operators on the way, and the outputs at which the walk stopped.
        """
        graph = self.graph
        skipped_call_by_operator: dict[int, ModuleCall] = {}
        returned_by: dict[TensorId, list[tuple[ModuleCall, str]]] = defaultdict(list)
        for call in self.skipped(cut):
            for index in range(call.start, call.end):
                skipped_call_by_operator[index] = call
            for path, tensor in self.fresh_outputs(call).items():
                returned_by[tensor].append((call, path))

        operators: set[int] = set()
        values: set[Value] = set()
        pending = list(reads)
        while pending:
            tensor, reader = pending.pop()
            returns = [(call, path) for call, path in returned_by[tensor] if call.end <= reader]
            if returns:
                # The stage receives this tensor, and repeats only the later in-place changes.
                call, path = returns[-1]
                values.add(Value(call.position, path))
                sources = graph.mutations(tensor, start=call.end, end=reader)
            else:
                sources = graph.sources(tensor, before=reader)

            for index in set(sources) - operators:
                if index in skipped_call_by_operator:
                    raise CannotSplit(
                        f"{skipped_call_by_operator[index].name} keeps a tensor that is used "
                        "later, such as an auxiliary loss or a cache, and does not return it"
                    )
                operators.add(index)
                pending += [(read, index) for read in graph.operators[index].reads]
        return operators, values

    def _is_skippable(self, call: ModuleCall) -> bool:
        """Whether a later stage can skip this call, and has a reason to.

        The reason is that some fresh output depends on weights. Each output that is not fresh must
        be one of the call's inputs, since that is where the skipping stage takes it from.
        """
        fresh = self.fresh_outputs(call)
        passed_on = {tensor for path, tensor in call.outputs.items() if path not in fresh}
        if not passed_on <= set(call.inputs.values()):
            return False
        for tensor in fresh.values():
            sources = self.graph.sources(tensor, before=call.end)
            if any(self._depends_on_weights[source] for source in sources):
                return True
        return False
