"""Saves a reference in a folder, to compare against on another machine or torch version.

The reference's code is not saved. So the folder holds each call's expected results, and how far
rounding in each precision can move them. docs/formats.md describes the format.

A *case* is one call to run alone, and a *stub* is a child of it that is replaced by its recorded
outputs. A result's *spread* is how far jitter, which is noise of the size of a rounding, moves it.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchrig.core.errors import RigError
from torchrig.core.files import digest, write_json
from torchrig.features.accuracy.judge.calibration import ONE_PROCESS, Distances
from torchrig.features.accuracy.judge.call_verdict import ReplayedResults
from torchrig.features.accuracy.judge.jitter import measure_spreads
from torchrig.features.accuracy.judge.reference import RecordedReference, reference_setup
from torchrig.features.accuracy.peers import CannotCheck
from torchrig.features.accuracy.record.run import (
    ModelRun,
    RecordedCall,
    TensorSnapshots,
    map_inputs,
    named_inputs,
)
from torchrig.features.accuracy.record.store import Store, StoredTensor
from torchrig.features.accuracy.replay.case import ROOT, CallPair, ReplayCase, ResultKey, Results
from torchrig.features.accuracy.replay.rounding import Jitter
from torchrig.features.accuracy.replay.runner import replay_in_float64
from torchrig.features.accuracy.tensor_files import TensorFiles, named_dtype
from torchrig.models.functional_module import FunctionalModule, plain_name
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import dtype_name, side_by_side, whole

FORMAT = 1
INDEX = "reference.json"
# What a save writes before its index: the arrays, and a draft of the index.
_UNFINISHED = re.compile(r"tensors/([0-9a-f]{32}\.npy)?|\.reference\.json\.\d+\.tmp")
_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)  # each result has a spread for each
# The fields of a RecordedCall that are saved as they are, and those that hold tensors.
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
    """Write the recorded run into `folder`, with each call's expected results and their spreads."""
    files = TensorFiles(folder / "tensors")
    model = recorded.model
    persistent_names = [plain_name(name) for name in model.modules[""].state_dict()]
    weights = {name: model.state[name] for name in persistent_names if name in model.state}

    expected_by_case = {}
    for case in _cases_to_save(recorded):
        with suppress(CannotCheck):  # the call cannot run alone, so it gets no entry
            replay_in_high_precision = partial(ReplayedResults, case)
            expected = ONE_PROCESS.attempt(replay_in_high_precision)
            expected_by_case[_signature(case)] = _encode_results(expected, recorded, files)

    after_step = recorded.keeper.state  # the weights' gradients, and the buffers
    index = {
        "format": FORMAT,
        "torch": torch.__version__,
        "random": recorded.run.side.random,  # whether the model draws random numbers
        "largest_gradient": recorded.keeper.largest_gradient,  # which sets float16's loss scale
        "weights": {name: files.put(tensor) for name, tensor in weights.items()},
        "state": [[*key, files.put_recorded(stored)] for key, stored in after_step.items()],
        "calls": [_encode_call(call, files) for call in recorded.run.calls.values()],
        "truths": expected_by_case,
    }
    write_json(folder / INDEX, index)  # last, so that an interrupted save cannot be loaded


def _cases_to_save(recorded: RecordedReference) -> Iterator[ReplayCase]:
    """Yield each call twice: whole, and with its children replaced by their recorded outputs.

    The whole call serves a candidate whose children differ from the reference's.
    """
    calls = recorded.run.calls
    for call in calls.values():
        whole_call = ReplayCase(
            pair=_pair_with_itself(call),
            stubs=[],
            reference=recorded.model,
            side=recorded.run.side,
            usual_gradient=recorded.usual_gradient,
        )
        yield whole_call
        if call.children and not call.needs_children:
            stubs = [_pair_with_itself(calls[child]) for child in call.children]
            yield replace(whole_call, stubs=stubs)


def _pair_with_itself(call: RecordedCall, dtype: torch.dtype | None = None) -> CallPair:
    """Make up a candidate for a call, since a replay takes a pair and no candidate exists yet.

    A replay reads only the shapes, strides and dtypes of the candidate's tensors. Here those are
    the reference's, with `dtype` for the floating ones if it is given.
    """
    layouts: dict[str, Any] = {group: {} for group in _TENSORS}
    for group in _TENSORS:
        for path, stored in getattr(call, group).items():
            layout = stored.layout
            if dtype and layout.dtype.is_floating_point:
                layout = replace(layout, dtype=dtype)
            layouts[group][path] = layout
    return CallPair(call, replace(call, **layouts))


def _signature(case: ReplayCase) -> str:
    """The key of a case's results in the index. It is a part of the saved format.

    A case's gradients depend on which children are stubs, and on whether one stub's output goes
    straight into another stub. So a candidate finds results only if it agrees in both.
    """
    stubs = []
    for stub in case.stubs:
        is_passed_on = [case.passes_on(stub, path) for path in stub.reference.inputs]
        stubs.append([stub.key, is_passed_on])
    return digest([case.pair.key, stubs])


def _encode_results(
    expected: ReplayedResults, recorded: RecordedReference, files: TensorFiles
) -> dict[str, Any]:
    spreads_by_precision = [
        _largest_spreads(expected, dtype, recorded.loss_scale(dtype)) for dtype in _PRECISIONS
    ]
    is_float64_model = any(t.dtype == torch.float64 for t in recorded.model.state.values())
    rows = []
    for key, tensor in expected.results.items():
        if tensor.dtype == torch.float64 and not is_float64_model:
            tensor = tensor.float()  # half the size, and it rounds far within float32's tolerance
        spreads = [largest.get(key, 0.0) for largest in spreads_by_precision]
        rows.append([*key, files.put(tensor), spreads])
    # `widest` is the dtype of the replay: float64, or float32 if the module does not run in that.
    return {"widest": dtype_name(expected.widest), "results": rows}


def _largest_spreads(expected: ReplayedResults, dtype: torch.dtype, loss_scale: float) -> Distances:
    """The furthest that jitter moves each result, from inputs and weights rounded to `dtype`."""
    case = expected.case
    rounded_case = replace(
        case,
        pair=_pair_with_itself(case.pair.reference, dtype),
        stubs=[_pair_with_itself(stub.reference, dtype) for stub in case.stubs],
        side=replace(case.side, cast=lambda _: dtype, loss_scale=loss_scale),
    )

    def rerun(jitter: Jitter) -> Results:
        results = replay_in_float64(rounded_case, jitter)
        return {
            (direction, name): tensor / loss_scale if direction == "backward" else tensor
            for (direction, name), tensor in results.items()
        }

    largest: Distances = {}
    for spread in measure_spreads(rerun, expected.results, dtype):
        for key, distance in spread.items():
            largest[key] = max(largest.get(key, 0.0), distance)
    return largest


def _encode_call(call: RecordedCall, files: TensorFiles) -> dict[str, Any]:
    plain_fields = ("key", "overwrites", "sources", "children", *_FLAGS)
    entry = {name: getattr(call, name) for name in plain_fields}
    entry["autocast"] = dtype_name(call.autocast) if call.autocast else None
    for group in _TENSORS:
        tensors = getattr(call, group)
        entry[group] = {path: files.put_recorded(stored) for path, stored in tensors.items()}
    return entry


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
        recorded = _decode_reference(index, TensorFiles(folder / "tensors"), model, inputs, store)
        return recorded, index["torch"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RigError(
            f"{folder} holds no whole reference. Make one with --save. ({error})"
        ) from None


def _decode_reference(
    index: dict[str, Any], files: TensorFiles, model: FunctionalModule, inputs: Any, store: Store
) -> RecordedReference:
    """Rebuild the recorded run from the folder's `index`, with the saved weights on `model`.

    The user's `inputs` give only the structure. Their tensors are replaced by the saved ones.
    """
    decoded_calls = [_decode_call(entry, files) for entry in index["calls"]]
    calls = {call.key: call for call in decoded_calls}
    root = calls[ROOT]
    weights = {name: files.read(entry) for name, entry in index["weights"].items()}
    _refuse_another_model(weights, model, root, inputs)
    inputs = map_inputs(lambda path, _: root.inputs[path].values(), *inputs)

    setup = replace(reference_setup(model), weights=weights, random=index["random"])
    run = ModelRun(setup, inputs, store)
    run.calls = calls
    keeper = TensorSnapshots(store)
    keeper.largest_gradient = index["largest_gradient"]
    keeper.state = {(kind, name): files.read(entry) for kind, name, entry in index["state"]}

    def look_up_results(case: ReplayCase) -> _SavedResults:
        entry = index["truths"].get(_signature(case))
        if entry is None or case.pair.unshared_outputs:
            raise CannotCheck("the saved reference has no result for it")
        return _decode_results(entry, files, case.side.loss_scale)

    loss = partial(_loss_with_gradients, root.gradients)
    return RecordedReference(run, keeper, store, inputs, loss, saved=look_up_results)


def _loss_with_gradients(gradients: dict[str, StoredTensor], output: Any) -> Tensor:
    """A loss that gives the saved output gradients, since this side's targets may differ."""
    loss = torch.zeros((), requires_grad=True)
    for path, tensor in named_tensors(output, "output").items():
        if path in gradients and tensor.shape == gradients[path].layout.shape:
            value, gradient = side_by_side(whole(tensor).cpu(), gradients[path].values())
            loss = loss + (value * gradient).sum()
    return loss


def _refuse_another_model(
    weights: dict[str, StoredTensor], model: FunctionalModule, root: RecordedCall, inputs: Any
) -> None:
    parameters = [plain_name(name) for name, _ in model.modules[""].named_parameters()]
    for name in [*parameters, *weights]:
        current = model.state.get(name)
        saved = weights.get(name)
        # A saved tensor that this model lacks is no reason to refuse.
        if saved is None or (current is not None and current.shape != saved.layout.shape):
            raise RigError(
                f"The saved reference is of another model: it has no {name} like this one's."
            )
    input_paths = sorted(named_inputs(*inputs))
    if input_paths != sorted(root.inputs):
        raise RigError(f"The saved reference takes {sorted(root.inputs)}, and not {input_paths}.")


def _decode_call(entry: dict[str, Any], files: TensorFiles) -> RecordedCall:
    fields = {name: entry[name] for name in _FLAGS}
    for group in _TENSORS:
        fields[group] = {path: files.read(tensor) for path, tensor in entry[group].items()}
    return RecordedCall(
        key=tuple(entry["key"]),
        autocast=named_dtype(entry["autocast"]) if entry["autocast"] else None,
        overwrites=entry["overwrites"],
        sources={path: (tuple(key), output) for path, (key, output) in entry["sources"].items()},
        children=[tuple(key) for key in entry["children"]],
        **fields,
    )


@dataclass
class _SavedResults:
    """One call's ExpectedResults, as read from the folder."""

    results: Results
    widest: torch.dtype
    largest_spreads: dict[torch.dtype, Distances]

    def spreads(self, dtype: torch.dtype, keys: Collection[ResultKey]) -> Iterator[Distances]:
        yield self.largest_spreads.get(dtype, {})

    def jittered_results(self, dtype: torch.dtype) -> Iterator[Results]:
        return iter(())  # the folder holds only their distances

    def run_in_candidates_precision(self) -> None:
        return None  # that would take the reference's code


def _decode_results(entry: dict[str, Any], files: TensorFiles, loss_scale: float) -> _SavedResults:
    """Gradients and their spreads are saved unscaled, and get the candidate's `loss_scale` here."""
    results: Results = {}
    largest_spreads: dict[torch.dtype, Distances] = {dtype: {} for dtype in _PRECISIONS}
    for direction, name, tensor, spreads in entry["results"]:
        scale = loss_scale if direction == "backward" else 1
        values = files.read(tensor).values()
        results[direction, name] = values if scale == 1 else values * scale
        for dtype, spread in zip(_PRECISIONS, spreads, strict=True):
            largest_spreads[dtype][direction, name] = spread * scale
    return _SavedResults(results, named_dtype(entry["widest"]), largest_spreads)
