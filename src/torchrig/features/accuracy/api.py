"""`torchrig.compare`: names the layers in which a candidate departs from its reference.

The reference is run once and recorded (record/). Each module call is then replayed alone (replay/),
and its error against float64 is compared with what rounding explains (judge/). This file checks the
arguments, and chooses between that plain case, a sharded candidate (sharded/), a model with other
names (ports/) and two functions (functions/). docs/accuracy.md describes the method and its limits.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrig.core.errors import RigError
from torchrig.features.accuracy import saved_reference
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.accuracy.functions.diagnose import compare_functions
from torchrig.features.accuracy.judge.calibration import ONE_PROCESS
from torchrig.features.accuracy.judge.candidate import (
    CandidateSettings,
    judge_candidate,
    merge_passes,
)
from torchrig.features.accuracy.judge.optimizer_step import MakeOptimizer, default_optimizer
from torchrig.features.accuracy.judge.passes import PrecisionPass
from torchrig.features.accuracy.judge.reference import (
    RecordedReference,
    device_of,
    record_reference,
)
from torchrig.features.accuracy.judge.zero_weights import check_behind_zeros, same_named_weights
from torchrig.features.accuracy.peers import PeerRanks
from torchrig.features.accuracy.ports.diagnose import compare_port, is_port
from torchrig.features.accuracy.record.rng import RandomState
from torchrig.features.accuracy.record.store import Store
from torchrig.features.accuracy.sharded.shards import StatedShards
from torchrig.hardware import devices, xla
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.tensor_values import is_sharded
from torchrig.models.training import unwrap
from torchrig.models.workload import default_loss, split_inputs

if TYPE_CHECKING:
    from torchrig.features.accuracy.sharded.batch_choice import ShardedCompare

Folder = str | os.PathLike[str]
MOST_REPRODUCERS = 20


def compare(
    reference: Any,
    candidate: Any,
    inputs: Any,
    device: Any = None,
    autocast: torch.dtype | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    *,
    dtype: torch.dtype | None = None,
    loss_scale: float | None = None,
    optimizer: MakeOptimizer = default_optimizer,
    candidate_optimizer: MakeOptimizer | None = None,
    memory_mib: float = 1024,
    reproducers: Folder | None = None,
    save: Folder | None = None,
    against: Folder | None = None,
    shards: StatedShards | None = None,
    group: Any = None,
    batch: Literal["own", "joined", "sequence", "zigzag"] | None = None,
    names: Mapping[str, str] | None = None,
    tries: Iterable[str] | None = None,
) -> Diagnosis:
    """Judge each module call of `candidate` alone, against `reference` in float64.

    `candidate` has the reference's weights; None means the reference itself. It
    runs on `device` (by default where it is), under `autocast`, with its weights cast to `dtype`.
    `inputs` is a tensor, a tuple or a dict. `loss` maps the output to a scalar. `loss_scale` is
    chosen to suit float16 unless given. `optimizer` makes one from a list of parameters.
    Records past `memory_mib` go to disk. `reproducers` is a folder for a script per culprit.

    `save` is a new folder to keep the reference in. `against` is such a folder, whose weights,
    inputs and results then take the reference's place.

    For a sharded candidate, every rank of `group` (by default all) calls this, and all get the
    same diagnosis. `shards` says how tensors are split, if that cannot be inferred from their
    values. It maps a pattern of names to a dimension, or to a function from the whole tensor to
    this rank's part. With `batch="joined"`, the reference runs on all ranks' inputs, concatenated
    along the first dimension, and each rank's candidate must give its share of that. `inputs` and
    `loss` are still this rank's own. "sequence" joins the ranks' tokens along the second dimension
    instead, and "zigzag" does so for ranks that each hold a run from either end. With "own", the
    reference runs on each rank's own batch. By default that is tried first, and "joined" after it
    if a candidate that mixes the ranks' samples seems faulty.

    A candidate with other module names is paired with the reference by its weights and the order
    of its calls. `names` adds pairs, from a pattern of the reference's names to the candidate's.

    Two functions are judged whole, on `inputs` and on variations of them. `tries` narrows those to
    some of sizes, layouts, values, masks and repeats.

    TF32 is off during the compare. The modules, the inputs, the random state and torch's switches
    are left as they were.
    """
    _refuse_bad_arguments(reference, candidate, autocast, dtype, loss_scale)
    if candidate is None:
        candidate = reference
    if device is not None:
        device = torch.device(device)

    if not (isinstance(reference, nn.Module) and isinstance(candidate, nn.Module)):
        _refuse_for_functions(save=save, against=against, shards=shards, names=names)
        function_device = device or torch.device(devices.default_type())
        with _compare_context(RandomState(function_device), function_device):
            return compare_functions(reference, candidate, inputs, device, autocast, dtype, tries)

    if tries is not None:
        raise RigError("`tries` is for two functions. To use it on modules, pass their `forward`.")
    _refuse_bad_modules(reference, candidate)
    _refuse_bad_batch(batch, uses_a_folder=save is not None or against is not None)
    if save is not None:
        if against is not None:
            raise RigError("Give either save or against.")
        saved_reference.refuse_to_overwrite(Path(save))

    model = FunctionalModule(candidate)
    device = _prepare_device(device, model, autocast)
    settings = CandidateSettings(
        device=device,
        autocast=autocast,
        dtype=dtype,
        loss_scale=loss_scale,
        reference_optimizer=optimizer,
        candidate_optimizer=candidate_optimizer or optimizer,
        random_state=RandomState(device),
    )
    with (
        _compare_context(settings.random_state, device),
        closing(Store(memory_mib * 2**20)) as store,
    ):
        arguments = split_inputs(inputs)
        reference_model = FunctionalModule(unwrap(reference))
        loss_function = loss or default_loss
        record = partial(record_reference, reference_model, arguments, loss_function, store)

        def sharded_compare() -> "ShardedCompare":
            from torchrig.features.accuracy.sharded.batch_choice import ShardedCompare

            peers = PeerRanks(group or dist.group.WORLD)
            return ShardedCompare(
                reference_model,
                arguments,
                loss_function,
                store,
                candidate,
                settings,
                shards or {},
                peers,
            )

        notes = []
        if batch not in (None, "own"):  # the reference is recorded on all ranks' inputs together
            return _note_missing_reproducers(sharded_compare().on_joined_batch(batch), reproducers)
        if against is not None:
            recorded, version = saved_reference.load(Path(against), model, arguments, store)
            notes.append(
                f"The weights, inputs and expected results come from {against} (torch {version})."
            )
        else:
            recorded = record()
        if save is not None:
            saved_reference.save(recorded, Path(save))
            notes.append(f"The reference was saved in {save}.")

        if _is_distributed(recorded, candidate, settings):
            diagnosis = sharded_compare().on_own_batches(recorded, may_join=batch is None)
            diagnosis = _note_missing_reproducers(diagnosis, reproducers)
        elif not recorded.saved and (names or is_port(recorded.model, model)):
            diagnosis = compare_port(recorded, FunctionalModule(candidate), settings, names or {})
        else:
            diagnosis = _diagnose(recorded, record, candidate, settings, reproducers)
        devices.synchronize(device)  # an error that ended the device's context voids the diagnosis
    diagnosis.notes.extend(notes)
    return diagnosis


def _prepare_device(
    device: torch.device | None, model: FunctionalModule, autocast: torch.dtype | None
) -> torch.device:
    """Return the device that the candidate is to run on, once it is known to be usable."""
    device = device or device_of(model)
    if device.type not in ("cpu", device_of(model).type):
        devices.choose_type(device.type)
    if device.type == "xla":
        xla.select()
    devices.require_autocast(device, autocast)
    return device


@contextmanager
def _compare_context(random_state: RandomState, device: torch.device) -> Iterator[None]:
    """A context with gradients on and TF32 off, after which the random state is put back.

    cuDNN and Triton use TF32 by default, and its error would count as a fault of every product.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            devices.without_tf32(),
            devices.triton_without_tf32(device),
        ):
            yield
    finally:
        random_state.restore()


def _is_distributed(
    recorded: RecordedReference, candidate: nn.Module, settings: CandidateSettings
) -> bool:
    if not _has_process_group():
        return False
    from torchrig.features.accuracy.sharded import all_ranks  # FSDP takes a second to import

    return all_ranks.is_distributed(recorded, candidate, settings)


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _note_missing_reproducers(sharded: Diagnosis, reproducers: Folder | None) -> Diagnosis:
    """Return a sharded candidate's diagnosis, with a note if its faults lack wanted reproducers."""
    if reproducers is not None and not sharded.ok:
        sharded.notes.append("A sharded candidate gets no reproducers.")
    return sharded


def _diagnose(
    recorded: RecordedReference,
    record_again: Callable[[], RecordedReference],
    candidate: nn.Module,
    settings: CandidateSettings,
    reproducers: Folder | None,
) -> Diagnosis:
    """Diagnose a candidate that runs in one process, and has the reference's module names.

    Weights that are all zero can hide a fault. `check_behind_zeros` then gives them other values,
    and the compare is repeated on a new recording from `record_again`.
    """

    def diagnose(recorded: RecordedReference, subfolder: str = "") -> Diagnosis:
        passes = judge_candidate(recorded, FunctionalModule(candidate), settings)
        diagnosis = merge_passes(passes)
        if reproducers is not None:
            _write_reproducers(diagnosis, passes, Path(reproducers, subfolder))
        return diagnosis

    return check_behind_zeros(
        diagnose(recorded),
        recorded,
        candidates_weights=partial(same_named_weights, candidate),
        compare_again=lambda: diagnose(record_again(), "zeros-perturbed"),
        peers=ONE_PROCESS,
    )


def _refuse_for_functions(**arguments_for_modules: Any) -> None:
    for name, value in arguments_for_modules.items():
        if value is not None:
            raise RigError(f"`{name}` needs two modules, and not a function.")


def _refuse_bad_modules(reference: nn.Module, candidate: nn.Module) -> None:
    for name, module in (("reference", reference), ("candidate", candidate)):
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise RigError(f"The {name} is scripted, which hides its calls. Pass the eager module.")
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise RigError(f"The {name} has lazy modules with no weights yet. Call it once first.")
    if any(map(is_sharded, reference.parameters())):
        raise RigError(
            "The reference is sharded. Pass the whole model, and the sharded one second."
        )


def _refuse_bad_arguments(
    reference: Any, candidate: Any, autocast: Any, dtype: Any, loss_scale: float | None
) -> None:
    for name, model in (("reference", reference), ("candidate", candidate)):
        is_left_out = name == "candidate" and model is None
        if not callable(model) and not is_left_out:
            raise TypeError(
                f"{name} must be an nn.Module or a function, not {type(model).__name__}"
            )
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(
            f"autocast must be torch.float16, torch.bfloat16 or None, not {autocast!r}"
        )
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}")
    if loss_scale is not None and not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive, not {loss_scale}")


def _refuse_bad_batch(batch: Any, *, uses_a_folder: bool) -> None:
    if batch not in (None, "own", "joined", "sequence", "zigzag"):
        choices = '"own" or "joined", or else "sequence" or "zigzag"'
        raise ValueError(f"batch must be {choices}, not {batch!r:.80}")
    if batch in (None, "own"):
        return
    if uses_a_folder:
        raise RigError(f'batch="{batch}" cannot be used with save or against.')
    if not _has_process_group():
        raise RigError(
            f'batch="{batch}" joins the inputs of several ranks, and there is no process group.'
            " Call init_process_group first, or leave out `batch`."
        )


def _write_reproducers(diagnosis: Diagnosis, passes: list[PrecisionPass], folder: Path) -> None:
    """Write a script for each of the worst culprits, and add its path to `diagnosis`."""
    for number, fault in enumerate(diagnosis.faults[:MOST_REPRODUCERS], start=1):
        pass_ = next(pass_ for pass_ in passes if pass_.precision == fault.precision)
        name = re.sub(r"[^\w.-]", "_", fault.name or "model")[:80]
        script = pass_.write_reproducer(fault, folder / f"{number}-{name}")
        if script:
            diagnosis.reproducers[fault.name] = script
        else:
            diagnosis.notes.append(f"{name} has no reproducer: no eager replay's norm shows it.")
    if len(diagnosis.faults) > MOST_REPRODUCERS:
        diagnosis.notes.append(f"Only the worst {MOST_REPRODUCERS} culprits have reproducers.")
