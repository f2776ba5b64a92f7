"""`torchrig.compare`: names the layers in which a candidate departs from its reference.

docs/accuracy.md describes the method and its limits.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchrig.core.errors import RigError
from torchrig.features.accuracy import saved_reference
from torchrig.features.accuracy.diagnosis import Diagnosis
from torchrig.features.accuracy.functions.diagnose import compare_functions
from torchrig.features.accuracy.judge.candidate import (
    CandidateSettings,
    diagnosis_of,
    judge_candidate,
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
    batch: Literal["own", "joined", "sequence", "zigzag"] = "own",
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
    instead, and "zigzag" does so for ranks that each hold a run from either end.

    A candidate with other module names is paired with the reference by its weights and the order
    of its calls. `names` adds pairs, from a pattern of the reference's names to the candidate's.

    Two functions are judged whole, on `inputs` and on variations of them. `tries` narrows those to
    some of sizes, layouts, values, masks and repeats.

    The modules, the inputs and the random state are left as they were.
    """
    _refuse_bad_arguments(reference, candidate, autocast, dtype, loss_scale)
    candidate = reference if candidate is None else candidate
    if not (isinstance(reference, nn.Module) and isinstance(candidate, nn.Module)):
        for_modules = {"save": save, "against": against, "shards": shards, "names": names}
        if given := [name for name, value in for_modules.items() if value is not None]:
            raise RigError(f"`{given[0]}` needs two modules, and not a function.")
        on = None if device is None else torch.device(device)
        with _as_it_was(RandomState(on or torch.device(devices.default_type()))):
            return compare_functions(reference, candidate, inputs, on, autocast, dtype, tries)
    if tries is not None:
        raise RigError("`tries` is for two functions. To use it on modules, pass their `forward`.")
    _refuse_bad_modules(reference, candidate)
    _refuse_bad_batch(batch, save is not None or against is not None)
    if save is not None:
        if against is not None:
            raise RigError("Give either save or against.")
        saved_reference.refuse_to_overwrite(Path(save))
    model = FunctionalModule(candidate)
    target = torch.device(device) if device is not None else device_of(model)
    if target.type != "cpu" and target.type != device_of(model).type:
        devices.choose_type(target.type)
    if target.type == "xla":
        xla.select()
    devices.require_autocast(target, autocast)
    optimizers = optimizer, candidate_optimizer or optimizer
    settings = CandidateSettings(
        target, autocast, dtype, loss_scale, optimizers, RandomState(target)
    )
    with ExitStack() as stack:
        stack.enter_context(_as_it_was(settings.random_state))
        store = stack.enter_context(closing(Store(memory_mib * 2**20)))
        arguments, notes = split_inputs(inputs), []
        to_record = FunctionalModule(unwrap(reference)), arguments, loss or default_loss, store
        record: Callable[[], RecordedReference] = partial(record_reference, *to_record)
        if batch != "own":
            from torchrig.features.accuracy.sharded import all_ranks

            peers = PeerRanks(group or dist.group.WORLD)
            to_join = *to_record, candidate, settings, peers, batch
            join = partial(all_ranks.record_on_joined_batch, *to_join)
            record, joined = join, join()
            recorded: RecordedReference = joined
            sizes = " + ".join(map(str, joined.batch.sizes))
            what = f"batch of {sizes} samples" if batch == "joined" else f"{sizes} tokens"
            notes.append(f"The reference ran on the ranks' joined {what}.")
        elif against is None:
            recorded = record()
        else:
            recorded, version = saved_reference.load(Path(against), model, arguments, store)
            notes.append(
                f"The weights, inputs and expected results come from {against} (torch {version})."
            )
        if save is not None:
            saved_reference.save(recorded, Path(save))
            notes.append(f"The reference was saved in {save}.")
        diagnosis = _diagnose(
            recorded, record, candidate, settings, shards or {}, group, reproducers, names
        )
    diagnosis.notes.extend(notes)
    return diagnosis


@contextmanager
def _as_it_was(random_state: RandomState) -> Iterator[None]:
    """A context with gradients on, after which the random state is put back."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        random_state.restore()


def _diagnose(
    recorded: RecordedReference,
    record: Callable[[], RecordedReference],
    candidate: nn.Module,
    settings: CandidateSettings,
    shards: StatedShards,
    group: Any,
    reproducers: Folder | None,
    names: Mapping[str, str] | None,
) -> Diagnosis:
    if dist.is_available() and dist.is_initialized():
        from torchrig.features.accuracy.sharded import (
            all_ranks,  # it imports FSDP, which takes a second
        )

        if all_ranks.is_distributed(recorded, candidate, settings):
            peers = PeerRanks(group or dist.group.WORLD)
            diagnosis = check_behind_zeros(
                all_ranks.compare_on_all_ranks(recorded, candidate, settings, shards, peers),
                recorded,
                partial(all_ranks.weight_copies, recorded, candidate, shards, peers),
                lambda: all_ranks.compare_on_all_ranks(
                    record(), candidate, settings, shards, peers
                ),
                peers,
            )
            if reproducers is not None and not diagnosis.ok:
                diagnosis.notes.append("A sharded candidate gets no reproducers.")
            return diagnosis

    model = FunctionalModule(candidate)
    if not recorded.saved and (names or is_port(recorded.run.side.model, model)):
        return compare_port(recorded, model, settings, names or {})

    def diagnose(recorded: RecordedReference, subfolder: str = "") -> Diagnosis:
        passes = judge_candidate(recorded, FunctionalModule(candidate), settings)
        diagnosis = diagnosis_of(passes)
        if reproducers is not None:
            _write_reproducers(diagnosis, passes, Path(reproducers, subfolder))
        return diagnosis

    return check_behind_zeros(
        diagnose(recorded),
        recorded,
        partial(same_named_weights, candidate),
        lambda: diagnose(record(), "zeros-perturbed"),
        PeerRanks(),
    )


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
    for name, given in (("reference", reference), ("candidate", candidate)):
        if not callable(given) and (given is not None or name == "reference"):
            raise TypeError(
                f"{name} must be an nn.Module or a function, not {type(given).__name__}"
            )
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(
            f"autocast must be torch.float16, torch.bfloat16 or None, not {autocast!r}"
        )
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}")
    if loss_scale is not None and not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive, not {loss_scale}")


def _refuse_bad_batch(batch: Any, uses_a_folder: bool) -> None:
    if batch not in ("own", "joined", "sequence", "zigzag"):
        choices = '"own" or "joined", or else "sequence" or "zigzag"'
        raise ValueError(f"batch must be {choices}, not {batch!r:.80}")
    if batch == "own":
        return
    if uses_a_folder:
        raise RigError(f'batch="{batch}" cannot be used with save or against.')
    if not (dist.is_available() and dist.is_initialized()):
        raise RigError(
            f'batch="{batch}" joins the inputs of several ranks, and there is no process group.'
            " Call init_process_group first, or leave out `batch`."
        )


def _write_reproducers(diagnosis: Diagnosis, passes: list[PrecisionPass], folder: Path) -> None:
    for number, fault in enumerate(diagnosis.faults[:MOST_REPRODUCERS], start=1):
        source = next(each for each in passes if each.precision == fault.precision)
        name = re.sub(r"[^\w.-]", "_", fault.name or "model")[:80]
        if script := source.write_reproducer(fault, folder / f"{number}-{name}"):
            diagnosis.reproducers[fault.name] = script
        else:
            diagnosis.notes.append(f"{name} has no reproducer: no eager replay of it fails.")
    if len(diagnosis.faults) > MOST_REPRODUCERS:
        diagnosis.notes.append(f"Only the worst {MOST_REPRODUCERS} culprits have reproducers.")
