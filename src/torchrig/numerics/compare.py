"""`torchrig.compare`: names the layers in which a candidate departs from its reference.

docs/accuracy.md describes the method and its limits.
"""

import math
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchrig import devices
from torchrig.errors import RigError
from torchrig.models.borrow import Model
from torchrig.models.nested import named_tensors
from torchrig.models.workload import default_loss, move, split_inputs
from torchrig.numerics.diagnosis import NOT_CHECKED, Diagnosis, Verdict
from torchrig.numerics.passes import Pass, Recorded
from torchrig.numerics.recording import Run, Side, TensorSnapshots, same_randomness
from torchrig.numerics.step import MakeOptimizer, default_optimizer
from torchrig.numerics.store import Store

MOST_REPRODUCERS = 20


def compare(
    reference: nn.Module,
    candidate: nn.Module | None,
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
    reproducers: str | os.PathLike[str] | None = None,
) -> Diagnosis:
    """Judge each module call of `candidate` alone, against `reference` in float64.

    `candidate` has the reference's module names and weights; None means the reference itself. It
    runs on `device` (by default where it is), under `autocast`, with its weights cast to `dtype`.
    `inputs` is a tensor, a tuple or a dict. `loss` maps the output to a scalar. `loss_scale` is
    chosen to suit float16 unless given. `optimizer` makes one from a list of parameters.
    Records past `memory_mib` go to disk. `reproducers` is a folder for a script per culprit.

    The modules, the inputs and the random state are left as they were.
    """
    _refuse_bad_arguments(reference, candidate, autocast, dtype, loss_scale)
    ours, arguments = Model(reference), split_inputs(inputs)
    theirs = ours if candidate is None else Model(candidate)
    target = torch.device(device) if device is not None else _home(theirs)
    if target.type != "cpu" and target.type != _home(theirs).type:
        devices.choose_type(target.type)
    devices.require_autocast(target, autocast)
    with (
        _own_random_state(target),
        torch.enable_grad(),
        closing(Store(memory_mib * 2**20)) as store,
    ):
        recorded = _record_reference(ours, arguments, loss or default_loss, store)
        side, coarsest, precision = _candidate(
            recorded, theirs, target, autocast, dtype, loss_scale
        )
        passes, notes = [Pass(recorded, side, coarsest, precision)], []
        if passes[0].recording_changed_output():
            notes.append("The candidate's output differs between a recorded run and a plain one.")
        if coarsest.itemsize <= 2:  # half precision hides errors under about 1.5%
            single = replace(side, cast=_at_least_single, cast_input=_at_least_single)
            try:
                single = replace(single, autocast=None, loss_scale=1.0)
                passes.append(Pass(recorded, single, torch.float32, "float32"))
            except RuntimeError as error:
                notes.append(
                    f"There was no float32 pass, since the candidate raises: {error!s:.200}"
                )
        for each in passes:
            each.judge_calls()
        passes[0].judge_optimizer(optimizer, candidate_optimizer or optimizer)
        if not recorded.keeper.largest_gradient:
            notes.append("No gradient flows, so the loss and the optimizer step were not checked.")
        if side.loss_scale != 1:
            notes.append(f"The loss was scaled by {side.loss_scale:g}.")
        diagnosis = Diagnosis(_verdicts(passes), passes[0].comparer.rows, precision, notes)
        if reproducers is not None:
            _write_reproducers(diagnosis, passes, Path(reproducers))
    return diagnosis


def _refuse_bad_arguments(
    reference: Any, candidate: Any, autocast: Any, dtype: Any, loss_scale: float | None
) -> None:
    for name, module in (
        ("reference", reference),
        ("candidate", reference if candidate is None else candidate),
    ):
        if not isinstance(module, nn.Module):
            raise TypeError(f"{name} must be an nn.Module, not {type(module).__name__}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise RigError(f"The {name} is scripted, which hides its calls. Pass the eager module.")
    if autocast not in (None, torch.float16, torch.bfloat16):
        raise ValueError(
            f"autocast must be torch.float16, torch.bfloat16 or None, not {autocast!r}"
        )
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise ValueError(f"dtype must be a floating torch.dtype or None, not {dtype!r}")
    if loss_scale is not None and not 0 < loss_scale < math.inf:
        raise ValueError(f"loss_scale must be positive, not {loss_scale}")


@contextmanager
def _own_random_state(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state()
    has_state = device.type != "cpu" and hasattr(
        torch.get_device_module(device.type), "get_rng_state"
    )
    forked: Any = (
        {"devices": [device], "device_type": device.type} if has_state else {"devices": []}
    )
    try:
        with torch.random.fork_rng(**forked):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _home(model: Model) -> torch.device:
    return next((tensor.device for tensor in model.state.values()), torch.device("cpu"))


def _at_least_single(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _record_reference(
    model: Model, inputs: Any, loss: Callable[[Any], Tensor], store: Store
) -> Recorded:
    side = Side(model, _home(model), _at_least_single, _at_least_single)

    def shared_loss(output: Any) -> Tensor:
        """The loss is not under test. It runs where its targets are, in the reference's dtype."""
        dtypes = [t.dtype for t in run.output.values() if t.is_floating_point()]
        value = loss(move(output, side.device, dtypes[0] if dtypes else None))
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise RigError(f"The loss must be a tensor with one element, not {value!r:.80}")
        return value

    with same_randomness(False):
        untouched = torch.get_rng_state()
    Run(side, inputs, store).unrecorded()
    side = replace(
        side, random=side.device.type != "cpu" or not torch.equal(untouched, torch.get_rng_state())
    )
    run, keeper = Run(side, inputs, store), TensorSnapshots(store)
    run.record(shared_loss, keeper)
    return Recorded(run, keeper, store, inputs, shared_loss)


def _candidate(
    recorded: Recorded,
    model: Model,
    device: torch.device,
    autocast: torch.dtype | None,
    dtype: torch.dtype | None,
    loss_scale: float | None,
) -> tuple[Side, torch.dtype, str]:
    """How the candidate runs, the coarsest dtype in that, and a name for its precision."""
    weights = [t.dtype for t in model.modules[""].parameters() if t.is_floating_point()]
    weights = (
        [dtype]
        if dtype
        else weights or [t.dtype for t in model.state.values() if t.is_floating_point()]
    )
    given = [t.dtype for t in named_tensors(recorded.inputs).values() if t.is_floating_point()]
    # Inputs follow weights that were cast. With float32 weights they stay as they were given.
    follow = weights[0] if weights and (dtype or weights[0] != torch.float32) else None
    used = [*weights, *([] if follow else given), *([autocast] if autocast else [])]
    coarsest = max(used or [torch.float32], key=lambda each: torch.finfo(each).eps)
    if loss_scale is None:
        largest = recorded.keeper.largest_gradient
        needs_one = coarsest == torch.float16 and largest > 0
        loss_scale = 2.0 ** math.floor(math.log2(256 / largest)) if needs_one else 1.0
    side = Side(
        model,
        device,
        cast=lambda own: dtype or own,
        cast_input=lambda own: follow or own,
        autocast=autocast,
        loss_scale=loss_scale,
        random=recorded.run.side.random,
    )
    return (
        side,
        coarsest,
        str(coarsest).removeprefix("torch.") + " autocast" * (coarsest == autocast),
    )


def _verdicts(passes: list[Pass]) -> list[Verdict]:
    first, found = passes[0], []
    for key, own in first.verdicts.items():
        culprits = [each.verdicts[key] for each in passes if each.verdicts[key].is_culprit]
        worst = max(culprits, key=lambda verdict: verdict.gravity, default=own)
        found.append(replace(worst, local_error=own.local_error))
    for name, module in first.reference.run.side.model.modules.items():
        does_work = module._parameters or type(module).forward is not nn.Module.forward
        if (name, 0) not in first.verdicts and does_work and not any(module.children()):
            reason = "it is never called; code that uses its weights directly is checked with them"
            found.append(replace(first.blank((name, 0)), verdict=NOT_CHECKED, reason=reason))
    return found


def _write_reproducers(diagnosis: Diagnosis, passes: list[Pass], folder: Path) -> None:
    for number, fault in enumerate(diagnosis.faults[:MOST_REPRODUCERS], start=1):
        source = next(each for each in passes if each.precision == fault.precision)
        name = re.sub(r"[^\w.-]", "_", fault.name or "model")[:80]
        if script := source.write_reproducer(fault, folder / f"{number}-{name}"):
            diagnosis.reproducers[fault.name] = script
        else:
            diagnosis.notes.append(f"{name} has no reproducer: it fails only inside the model.")
    if len(diagnosis.faults) > MOST_REPRODUCERS:
        diagnosis.notes.append(f"Only the worst {MOST_REPRODUCERS} culprits have reproducers.")
