"""Saves a reference in a folder, to compare against on another machine or torch version.

The reference's code is not saved. So the folder holds each call's expected results, and how far
rounding in each precision can move them. docs/formats.md describes the format.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.core.files import digest, write_json
from torchrig.features.accuracy.judge.calibration import (
    ComputedResults,
    Distances,
    distances,
    jittered,
)
from torchrig.features.accuracy.judge.reference import (
    RecordedReference,
    at_least_float32,
    device_of,
)
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.run import (
    ModelRun,
    ModelSetup,
    RecordedCall,
    TensorSnapshots,
    map_inputs,
    named_inputs,
)
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.replay.case import CallPair, ReplayCase, Results
from torchrig.features.accuracy.tensor_files import TensorFiles, named_dtype
from torchrig.models.functional_module import FunctionalModule, plain_name
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import dtype_name, side_by_side, whole

FORMAT = 1
INDEX = "reference.json"
# What a save writes before its index: the arrays, and a draft of the index.
_UNFINISHED = re.compile(r"tensors/([0-9a-f]{32}\.npy)?|\.reference\.json\.\d+\.tmp")
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
_FLAGS = ("settings", "tracks_gradients", "recomputed", "twice_differentiated", "needs_children")
_TENSORS = ("inputs", "outputs", "gradients")


def refuse_to_overwrite(folder: Path) -> None:
    """Accept a new folder, an empty one, or one that holds only what an interrupted save wrote."""
    if not folder.exists():
        return
    if (folder / INDEX).exists():
        raise RigError(
            f"{folder} is not empty: it holds a reference. Compare with that by --against, or save"
            " in a new folder."
        )
    if not folder.is_dir():
        raise RigError(f"{folder} is a file. Save the reference in a new folder.")
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")
        if path.is_symlink() or not _UNFINISHED.fullmatch(name):
            raise RigError(
                f"{folder} is not empty: it holds {name}. Save the reference in a new folder."
            )


def save(recorded: RecordedReference, folder: Path) -> None:
    files, side = TensorFiles(folder / "tensors"), recorded.run.side
    stored = map(plain_name, side.model.modules[""].state_dict())
    weights = {name: side.model.state[name] for name in stored if name in side.model.state}
    truths = {}
    for case in _cases(recorded):
        with suppress(CannotCheck):
            truth = PeerRanks().attempt(lambda case=case: ComputedResults(case))  # type: ignore[misc]
            truths[_signature(case)] = _truth_entry(truth, recorded, files)
    index = {
        "format": FORMAT,
        "torch": torch.__version__,
        "random": side.random,
        "largest_gradient": recorded.keeper.largest_gradient,
        "weights": {name: files.put(tensor) for name, tensor in weights.items()},
        "state": [[*key, files.put_kept(kept)] for key, kept in recorded.keeper.state.items()],
        "calls": [_call_entry(call, files) for call in recorded.run.calls.values()],
        "truths": truths,
    }
    write_json(folder / INDEX, index)  # last, so that an interrupted save cannot be loaded


def load(
    folder: Path, model: FunctionalModule, inputs: Any, store: Store
) -> tuple[RecordedReference, str]:
    """Return the saved run, set up to run on `model`, and the version of torch that saved it."""
    if (folder / "tensors").is_dir() and not (folder / INDEX).exists():
        raise RigError(
            f"{folder} holds no whole reference, since its save was interrupted. Run the same"
            " --save again."
        )
    try:
        index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
        if index["format"] != FORMAT:
            raise RigError(f"{folder} has format {index['format']}, which needs a newer torchrig.")
        recorded = _recorded(index, TensorFiles(folder / "tensors"), model, inputs, store)
        return recorded, index["torch"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RigError(
            f"{folder} holds no whole reference. Make one with --save. ({error})"
        ) from None


def _recorded(
    index: dict[str, Any], files: TensorFiles, model: FunctionalModule, inputs: Any, store: Store
) -> RecordedReference:
    calls = {call.key: call for call in (_call(entry, files) for entry in index["calls"])}
    root, weights = calls["", 0], {name: files.kept(at) for name, at in index["weights"].items()}
    _refuse_another_model(weights, model, root, inputs)
    inputs = map_inputs(lambda path, _: root.inputs[path].values(), *inputs)
    side = ModelSetup(model, device_of(model), at_least_float32, at_least_float32, weights=weights)
    run, keeper = (
        ModelRun(replace(side, random=index["random"]), inputs, store),
        TensorSnapshots(store),
    )
    run.calls, keeper.largest_gradient = calls, index["largest_gradient"]
    keeper.state = {(kind, name): files.kept(entry) for kind, name, entry in index["state"]}

    def loss(output: Any) -> Tensor:
        """A loss that gives the saved output gradients, since this side's targets may differ."""
        terms = [torch.zeros((), requires_grad=True)]
        for path, tensor in named_tensors(output, "output").items():
            if path in root.gradients and tensor.shape == root.gradients[path].layout.shape:
                value, gradient = side_by_side(whole(tensor).cpu(), root.gradients[path].values())
                terms.append((value * gradient).sum())
        return sum(terms[1:], terms[0])

    def truth(case: ReplayCase) -> _SavedResults:
        if (entry := index["truths"].get(_signature(case))) is None:
            raise CannotCheck("the saved reference has no result for it")
        return _SavedResults.of(entry, files, case.side.loss_scale)

    return RecordedReference(run, keeper, store, inputs, loss, truth)


def _refuse_another_model(
    weights: dict[str, StoredTensor], model: FunctionalModule, root: RecordedCall, inputs: Any
) -> None:
    parameters = [plain_name(name) for name, _ in model.modules[""].named_parameters()]
    for name in [*parameters, *weights]:
        ours, saved = model.state.get(name), weights.get(name)
        if saved is None or (ours is not None and ours.shape != saved.layout.shape):
            raise RigError(
                f"The saved reference is of another model: it has no {name} like this one's."
            )
    if (given := sorted(named_inputs(*inputs))) != sorted(root.inputs):
        raise RigError(f"The saved reference takes {sorted(root.inputs)}, and not {given}.")


@dataclass
class _SavedResults:
    """One call's ExpectedResults, as read from the folder."""

    results: Results
    widest: torch.dtype
    moves: dict[torch.dtype, Distances]

    @staticmethod
    def of(entry: dict[str, Any], files: TensorFiles, loss_scale: float) -> "_SavedResults":
        results: Results = {}
        moves: dict[torch.dtype, Distances] = {dtype: {} for dtype in _PRECISIONS}
        for direction, name, tensor, responses in entry["results"]:
            scale, values = (
                (loss_scale if direction == "backward" else 1),
                files.kept(tensor).values(),
            )
            results[direction, name] = values if scale == 1 else values * scale
            for dtype, response in zip(_PRECISIONS, responses, strict=True):
                moves[dtype][direction, name] = response * scale
        return _SavedResults(results, named_dtype(entry["widest"]), moves)

    def responses(
        self, dtype: torch.dtype, keys: Collection[tuple[str, str]]
    ) -> Iterator[Distances]:
        yield self.moves.get(dtype, {})

    def reference_gap(self, key: tuple[str, str], dtype: torch.dtype) -> None:
        return None


def _cases(recorded: RecordedReference) -> Iterator[ReplayCase]:
    """Yield each call twice: whole, and with its children replaced by their recorded outputs.

    The whole one serves a candidate whose children differ from the reference's.
    """
    calls, side = recorded.run.calls, recorded.run.side
    for call in calls.values():
        whole_call = ReplayCase(
            _paired(call), [], side.model, side, usual_gradient=recorded.usual_gradient
        )
        yield whole_call
        if call.children and not call.needs_children:
            yield replace(whole_call, stubs=[_paired(calls[child]) for child in call.children])


def _paired(call: RecordedCall, dtype: torch.dtype | None = None) -> CallPair:
    """Pair a call with itself as the candidate, whose floating tensors are in `dtype` if given."""
    layouts: dict[str, Any] = {group: {} for group in _TENSORS}
    for group in _TENSORS:
        for path, kept in getattr(call, group).items():
            is_cast = dtype and kept.layout.dtype.is_floating_point
            layouts[group][path] = replace(kept.layout, dtype=dtype) if is_cast else kept.layout
    return CallPair(call, replace(call, **layouts))


def _signature(case: ReplayCase) -> str:
    """The key of a case's results in the index. It is a part of the saved format."""
    stubs = [
        [stub.reference.key, [case.passes_on(stub, path) for path in stub.reference.inputs]]
        for stub in case.stubs
    ]
    return digest([case.pair.reference.key, stubs])


def _truth_entry(
    truth: ComputedResults, recorded: RecordedReference, files: TensorFiles
) -> dict[str, Any]:
    responses = [
        _largest_responses(truth, dtype, recorded.loss_scale(dtype)) for dtype in _PRECISIONS
    ]
    narrow = truth.case.side.model.state.values()
    keeps_float64 = any(tensor.dtype == torch.float64 for tensor in narrow)
    results = []
    for key, tensor in truth.results.items():
        if tensor.dtype == torch.float64 and not keeps_float64:
            tensor = tensor.float()  # half the size, and it rounds far within float32's tolerance
        results.append([*key, files.put(tensor), [each.get(key, 0.0) for each in responses]])
    return {"widest": dtype_name(truth.widest), "results": results}


def _largest_responses(truth: ComputedResults, dtype: torch.dtype, loss_scale: float) -> Distances:
    """The furthest that jitter moves each result, from inputs and weights rounded to `dtype`."""
    case = truth.case
    case = replace(
        case,
        pair=_paired(case.pair.reference, dtype),
        stubs=[_paired(stub.reference, dtype) for stub in case.stubs],
        side=replace(case.side, cast=lambda _: dtype, loss_scale=loss_scale),
    )
    largest: Distances = {}
    for moved in jittered(case, dtype):
        moved = {key: t / loss_scale if key[0] == "backward" else t for key, t in moved.items()}
        for key, distance in distances(moved, truth.results).items():
            largest[key] = max(largest.get(key, 0.0), distance)
    return largest


def _call_entry(call: RecordedCall, files: TensorFiles) -> dict[str, Any]:
    entry = {
        name: getattr(call, name) for name in ("key", "overwrites", "sources", "children", *_FLAGS)
    }
    entry["autocast"] = call.autocast and dtype_name(call.autocast)
    for group in _TENSORS:
        entry[group] = {path: files.put_kept(kept) for path, kept in getattr(call, group).items()}
    return entry


def _call(entry: dict[str, Any], files: TensorFiles) -> RecordedCall:
    tensors: dict[str, Any] = {
        group: {path: files.kept(at) for path, at in entry[group].items()} for group in _TENSORS
    }
    return RecordedCall(
        tuple(entry["key"]),
        entry["autocast"] and named_dtype(entry["autocast"]),
        overwrites=entry["overwrites"],
        sources={path: (tuple(key), of) for path, (key, of) in entry["sources"].items()},
        children=[tuple(key) for key in entry["children"]],
        **tensors,
        **{name: entry[name] for name in _FLAGS},
    )
