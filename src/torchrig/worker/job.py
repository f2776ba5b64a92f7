"""Runs one job: decides which devices its ranks get, launches them, and builds the record."""

import platform
import time
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from torchrig import __version__
from torchrig.core import locations, sources
from torchrig.core.errors import RigError
from torchrig.core.record import Record, blank
from torchrig.core.spec import Spec, further_counts, placements, preset_for
from torchrig.hardware import devices, machine
from torchrig.worker import merge, more_ranks, verdicts
from torchrig.worker.experiment_file import runs_commands
from torchrig.worker.launch import run_group
from torchrig.worker.rank import Group


def run_job(spec: Spec) -> Record:
    """Run the experiment and return its record.

    A job usually has one part. With too few accelerators for its ranks it has two: one on a single
    accelerator, and one on CPU ranks that stand in for the full number.
    """
    started = datetime.now(timezone.utc)
    start_s = time.monotonic()
    try:
        device_type = devices.choose_type(spec.device)
        devices.require_kernels(device_type)
    except RigError as error:
        return blank(spec.name, "crashed", str(error))
    if device_type == "cpu" and spec.expected_gpu:
        return blank(spec.name, "crashed", devices.unused_gpu(*spec.expected_gpu))
    if device_type == "xla" and spec.ranks > 1:
        return blank(spec.name, "skipped", "Several ranks are not supported on XLA.")

    available = devices.count(device_type) * len(spec.hosts)
    if device_type != "cpu" and available < spec.ranks and runs_commands(spec):
        reason = f"Its {spec.ranks} ranks need a device each, and there are {available}."
        return blank(spec.name, "skipped", reason)

    parts: dict[str, Record] = {}
    for device, ranks in placements(device_type, available, spec.ranks):
        stands_in = device != device_type
        group = Group(
            device=device,
            ranks=ranks,
            preset=preset_for(device, spec.preset, stands_in=stands_in),
            out=str(Path(spec.out) / device) if parts else spec.out,
            nodes=min(ranks, len(spec.hosts)),
            stands_in=stands_in,
            ends_at=started.timestamp() + spec.timeout_s,
        )
        parts[device] = _run_part(spec, group, available, deadline=start_s + spec.timeout_s)
        if parts[device]["status"] == "crashed":
            break

    part_environments = [part["environment"] for part in parts.values()]
    record = merge.merge_devices(parts)
    for internal_field in ("at", "refused"):  # `run_rank` adds these to a crashed rank's result
        record.pop(internal_field, None)
    if spec.ranks > 1:
        _note_unlike_devices(record, device_type)
    failure = verdicts.failure(record["checks"])
    if failure and record["status"] != "crashed":
        record |= {"status": "failed", "reason": failure}

    return record | {
        "started": started.isoformat(timespec="seconds"),
        "duration_s": round(time.monotonic() - start_s, 2),
        "environment": _environment(spec, part_environments, record.pop("modules")),
        "sources": _users_sources(spec, record["sources"]),
        "code": sorted({*record["code"], *sources.own_code()}),
    }


def _run_part(spec: Spec, group: Group, available: int, deadline: float) -> Record:
    """Run on one type of device, and on more of the `available` devices if the job asks for all."""
    part = _run_repeats(spec, group, deadline)
    if spec.every_gpu and part["status"] == "ok":
        for ranks in further_counts(group.device, group.preset, available, group.ranks):
            out = Path(group.out) / f"{ranks}-ranks"
            wider = replace(group, ranks=ranks, out=str(out), extends_curve=True)
            more_ranks.extend(part, _run_repeats(spec, wider, deadline), ranks)
    part["environment"] |= {
        "device": group.device,
        "preset": group.preset,
        "params": part["params"],
    }
    return part


def _run_repeats(spec: Spec, group: Group, deadline: float) -> Record:
    """Launch the group once for each of the job's `repeats`, until a launch does not end well."""
    results = []
    for repeat in range(spec.repeats):
        out = Path(group.out) / f"repeat-{repeat + 1}" if repeat else Path(group.out)
        scratch = spec.scratch / f"{group.device}-{group.ranks}-{repeat}"
        launch = replace(group, out=str(out), scratch=str(scratch))
        results.append(merge.merge_ranks(run_group(spec, launch, deadline)))
        if results[-1]["status"] != "ok":
            break
    return merge.merge_repeats(results)


def _note_unlike_devices(record: Record, device_type: str) -> None:
    """List as omitted the devices that got no rank because they differ from the first."""
    unused = devices.unlike(device_type)
    if unused:
        reason = (
            f"ranks need like devices, and the first is the {devices.names(device_type)[0]}. "
            "Choose others with CUDA_VISIBLE_DEVICES"
        )
        record["omitted"].append({"what": ", ".join(unused), "reason": reason})


def _users_sources(spec: Spec, digests: dict[str, str]) -> dict[str, str]:
    """Leave out a built-in experiment's own file, which the host fingerprints by itself."""
    by_path = dict(sorted(digests.items()))
    if Path(spec.file).is_relative_to(locations.EXPERIMENTS):
        by_path.pop(spec.file, None)
    return by_path


def _environment(spec: Spec, parts: list[dict[str, Any]], modules: list[str]) -> dict[str, Any]:
    gpus = machine.gpus_present()
    drivers = [driver for *_, driver in gpus]
    packages = sources.package_versions(modules)
    return {
        "device": parts[0]["device"],
        "preset": parts[0]["preset"],
        "threads": spec.threads,
        "seed": spec.seed,
        "repeats": spec.repeats,
        "cpu": machine.cpu_name(),
        "memory_bytes": machine.memory_bytes(),
        "gpus": [name for name, *_ in gpus],
        "driver": drivers[0] if drivers else None,
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "torchrig": __version__,
        "packages": packages,
        "builds": {name: sources.build_of(name) for name in packages},
        "parts": parts,
    }
