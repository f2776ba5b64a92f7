"""Runs one attempt at a job: starts the worker, and publishes a record even if it crashes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torchrig.core import locations, record
from torchrig.core.errors import RigError, nearest
from torchrig.core.files import digest, write_atomic, write_json
from torchrig.core.secret_values import Secrets
from torchrig.core.spec import GUARD_VARIABLE, GUARDS, Spec
from torchrig.core.temporary_folders import temporary_folder
from torchrig.hardware import machine
from torchrig.study.config.jobs import Job, Study
from torchrig.study.inputs import job_secrets, used_files
from torchrig.study.inputs.digests import STATE
from torchrig.study.plan import fingerprint
from torchrig.study.run import provenance, shared_peak
from torchrig.study.run.node import WorkerLaunch, access
from torchrig.study.run.process import supervise
from torchrig.study.run.progress import Progress
from torchrig.study.runtimes import checkouts, cluster, cuda, downloads, engines, gpu_access
from torchrig.study.runtimes.commands import as_seen_inside, worker_command
from torchrig.study.runtimes.engines import Runtime
from torchrig.study.runtimes.variables import recorded_variables, tuning_variables

START_UP_S = 120  # on top of timeout_s, which the worker enforces itself once it is up
_HINTS = {
    "No module named 'torch'": "That Python has no PyTorch.",
    "No space left on device": "The disk is full.",
}


def run_job(
    study: Study,
    job: Job,
    *,
    scheduled: bool,
    submitted: dict[str, Any] | None = None,
    run_id: str = "",
) -> record.Record:
    folder, attempt = study.results / job.key, record.new_attempt()
    record.require_replaceable(folder)
    out = folder / "attempts" / attempt
    for unfinished in folder.glob("attempts/*/.work"):
        if not _is_published(folder, unfinished.parent.name):
            shutil.rmtree(unfinished.parent, ignore_errors=True)
    (out / ".work").mkdir(parents=True)
    try:
        runtime = engines.choose(study)
        if runtime.needs_build:
            version = cuda.choose(study.settings.container).version
            raise RigError(
                f"{runtime.name} has no image here. Run `snakemake --cores 1 image`, with "
                f"`container.cuda: {version}` if that is on another machine."
            )
        engines.require_suitable(study, runtime)
        downloads.fetch_all([job])
        # Read before the run: an edit made meanwhile must leave this result stale.
        fingerprints = fingerprint.Fingerprints(study, None if scheduled else runtime, submitted)
        inputs, code = fingerprints.inputs(job), fingerprints.worker_code
        commits = provenance.commits(study.root, study.results)
        variables = tuning_variables() | (downloads.offline() if job.named.hub else {})
        variables |= _chosen_guard()
        secrets = job_secrets.needed_by(study, job)
        start = WorkerLaunch(
            study=study.model_copy(update={"jobs": []}),
            job=job,
            runtime=runtime,
            out=out,
            variables=variables,
            # A scheduler sets this variable on each node.
            visible_gpus=None if scheduled else os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        with _private_folder(start) as private:
            found = _launch(start, Secrets(secrets), private, scheduled=scheduled)
        if secret_digests := job_secrets.fingerprints(study, job, salt=attempt):
            found["secrets"] = secret_digests
        found |= {"inputs": inputs, "fingerprint": digest(inputs)}
        found["code"] = {name: code[name] for name in found.get("code", []) if name in code}
        found["environment"] |= commits | _about(study, runtime, scheduled)
    except RigError as error:
        found = record.blank(job.name, "crashed", str(error))
    found |= {"uses": job.uses, "sweep": job.sweep, "params": found["params"] | job.params}
    for part in found["environment"].get("parts", []):
        part["params"] |= job.params
    if job.arm:
        found["arm"] = job.arm
    if job.named.models:
        found["models"] = job.named.models
    shared_peak.share(found, study.results, run_id, is_rerun=(folder / "record.json").exists())
    record.publish(folder, found, attempt)
    shutil.rmtree(out / ".work", ignore_errors=True)
    return found


def describe_devices(study: Study, runtime: Runtime) -> dict[str, Any]:
    """Ask torch, inside the runtime that jobs use, which devices it has."""
    require_torch(runtime)
    container = access(study, f"torchrig-{record.new_attempt()}")
    command = worker_command(runtime, container, "describe", f"--device={study.settings.device}")
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    try:
        found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise RigError(f"The worker does not start. {_diagnose(done.stderr)}") from None
    if "error" in found:
        raise RigError(f"Config: {found['error']}")
    return found


def require_runnable(study: Study, jobs: list[Job], runtime: Runtime) -> None:
    """Raise now for any problem that would make every job crash."""
    require_torch(runtime)
    _chosen_guard()
    engines.require_suitable(study, runtime)
    for job in jobs:
        cluster.hosts(study, job, scheduled=False)
        job_secrets.needed_by(study, job)
        for commit in job.named.commits:
            checkouts.require(commit, study.root)
    if runtime.needs_build:
        gpu_access.require(study, runtime.name, may_pull=False)
    device = study.settings.device
    if device == "cpu" or runtime.needs_build or (device == "auto" and not machine.gpus_to_use()):
        return
    require_gpu_in_use(study, describe_devices(study, runtime))


def require_gpu_in_use(study: Study, found: dict[str, Any]) -> None:
    """Raise if the host has a GPU that torch cannot use. `found` is from `describe_devices`."""
    if found["device"] == "cpu" and (gpu := _expected_gpu(study)):
        build = {"torch": found["torch"], "is_rocm_build": found.get("is_rocm_build", False)}
        raise RigError(machine.unused_gpu(*gpu, **build))


def _expected_gpu(study: Study) -> list[str]:
    return machine.first_gpu() if study.settings.device == "auto" else []


def require_torch(runtime: Runtime) -> None:
    if runtime.name == "host" and importlib.util.find_spec("torch") is None:
        why = f" ({runtime.note})" if runtime.note else ""
        raise RigError(
            f"Jobs would run on the host{why}, and this Python has no torch. "
            "Run `pip install torch torchvision`, or use a container."
        )


def _chosen_guard() -> dict[str, str]:
    """Pass the user's choice on to containers and to other hosts."""
    if not (guard := os.environ.get(GUARD_VARIABLE)):
        return {}
    if guard not in GUARDS:
        raise RigError(
            f"{GUARD_VARIABLE} is {guard!r}, which is no guard. {nearest(guard, GUARDS)}"
        )
    return {GUARD_VARIABLE: guard}


def _private_folder(start: WorkerLaunch) -> AbstractContextManager[Path]:
    """A folder for whatever holds secrets. Containers and other hosts can see only the study."""
    if start.runtime.name == "host" and start.job.nodes == 1:
        return temporary_folder()
    (start.study.root / STATE).mkdir(parents=True, exist_ok=True)
    return temporary_folder(start.study.root / STATE)


def _launch(
    start: WorkerLaunch, secrets: Secrets, private: Path, *, scheduled: bool
) -> record.Record:
    study, job, out = start.study, start.job, start.out
    require_torch(start.runtime)
    spec = _spec(start, cluster.hosts(study, job, scheduled=scheduled))
    if secrets.values:
        spec = replace(spec, secrets_file=str(private / "secrets.json"))
        write_json(Path(spec.secrets_file), secrets.values)
    write_json(spec.scratch / "spec.json", asdict(spec))
    if job.nodes == 1:
        commands = [start.command(0)]
    else:
        write_atomic(file := private / "start.json", start.model_dump_json())
        program = [sys.executable, "-P", "-m", "torchrig.study.run.node", str(file)]
        commands = [
            cluster.on_host(study, job, host, [*program, str(node)], scheduled=scheduled)
            for node, host in enumerate(spec.hosts)
        ]
    try:
        start.remove_container(0)  # a killed run may have left one
        with start.watching_gpus(0) if job.nodes == 1 else nullcontext():
            problem = supervise(
                commands,
                cwd=study.root,
                variables=start.variables,
                log=out / "log.txt",
                redact=secrets.redacted_log,
                timeout_s=job.timeout_s + START_UP_S,
                lock=spec.lock,
                progress=Progress.of(study, job),
            )
    finally:
        start.remove_container(0)
    # An engine's exit status cannot be trusted, so a job is judged by its record alone.
    if (spec.scratch / "record.json").exists():
        found = record.read(spec.scratch / "record.json")
    else:
        log = (out / "log.txt").read_text(errors="replace")
        reason = f"{problem or 'The worker left no record.'} {_diagnose(log)}"
        found = record.blank(job.name, "crashed", reason)
    used_files.describe(found, study, job, start.on_host, secrets, salt=out.name)
    ran_users_code = bool(found["sources"] or job.named.commits or found["status"] == "crashed")
    job_secrets.redact_artifacts(out, secrets, ran_users_code=ran_users_code)
    return record.without_secrets(found, secrets)


def _spec(start: WorkerLaunch, hosts: list[str]) -> Spec:
    study, job, settings = start.study, start.job, start.study.settings
    local = job.nodes == 1  # other hosts may have other numbers of cores
    limits = [limit for limit in (settings.threads, job.resources.cpus) if limit]
    return Spec(
        name=job.name,
        file=str(as_seen_inside(start.runtime, study.file(job))),
        root=str(study.root),
        out=str(start.out),
        params=_without_home(job.params, [*job.named.code, *job.named.data]),
        preset=settings.preset,
        device=settings.device,
        seed=settings.seed,
        ranks=job.ranks,
        repeats=job.repeats,
        threads=fingerprint.threads(study, job) if local else min(limits, default=0),
        cpus=machine.allowed_cpus() if local else [],
        timeout_s=job.timeout_s,
        hosts=hosts,
        expected_gpu=_expected_gpu(study),
        every_gpu=job.every_gpu,
        peak_tflops=settings.peak_tflops,
        models=_without_home(job.named.models, [*job.named.code, *job.named.data]),
        checkouts={
            name: checkouts.export(name, study.root, start.out / f".work/commit-{index}")
            for index, name in enumerate(dict.fromkeys(job.named.commits))
        },
    )


def _about(study: Study, runtime: Runtime, scheduled: bool) -> dict[str, Any]:
    return {
        "runtime": runtime.name,
        "runtime_note": runtime.note,
        "image": runtime.image and locations.shorten(Path(runtime.image), study.root),
        "image_id": runtime.image_id,
        "scheduled": scheduled,
        "variables": recorded_variables(),
    }


def _without_home(value: Any, files: list[str]) -> Any:
    """Expand `~` in file names, since a container has another home folder."""
    if isinstance(value, dict):
        return {key: _without_home(item, files) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_home(item, files) for item in value]
    for file in files if isinstance(value, str) else ():
        if file.startswith("~/"):
            value = value.replace(file, str(Path.home()) + file[1:])
    return value


def _is_published(folder: Path, attempt: str) -> bool:
    latest = folder / "record.json"
    in_latest = latest.exists() and attempt.encode() in latest.read_bytes()
    return in_latest or (folder / "history" / f"{attempt}.json").exists()


def _diagnose(log: str) -> str:
    hints = [hint for sign, hint in _HINTS.items() if sign in log]
    hints += filter(None, [gpu_access.remedy(log)])
    last = [line.strip() for line in log.splitlines() if line.strip()][-3:]
    return " ".join([*hints, f"Its last output: {' | '.join(last)[-600:]}" if last else ""]).strip()
