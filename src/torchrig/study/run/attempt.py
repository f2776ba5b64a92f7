"""Runs one attempt at a job: starts the worker, and publishes a record even if it crashes."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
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
from torchrig.study.run import provenance
from torchrig.study.run.node import WorkerLaunch, access
from torchrig.study.run.process import supervise
from torchrig.study.run.progress import Progress
from torchrig.study.runtimes import checkouts, cluster, cuda, downloads, engines, gpu_access
from torchrig.study.runtimes.commands import as_seen_inside, worker_command
from torchrig.study.runtimes.engines import Runtime
from torchrig.study.runtimes.variables import recorded_variables, tuning_variables

START_UP_S = 120  # on top of timeout_s, which the worker enforces itself once it is up
# Text in a crashed worker's output, and what it means.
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
) -> record.Record:
    """Run a job, and publish and return its record.

    `scheduled` says that a scheduler started this process, and `submitted` then has the inputs
    that only the submitting process knows.
    """
    folder = study.results / job.key
    record.require_replaceable(folder)
    _remove_unfinished_attempts(folder)
    attempt = record.new_attempt()
    out = folder / "attempts" / attempt
    (out / ".work").mkdir(parents=True)

    start_s = time.monotonic()
    try:
        result = _measure(study, job, out, scheduled=scheduled, submitted=submitted)
    except RigError as error:
        result = record.blank(job.name, "crashed", str(error))
    # A worker that was killed has not said how long it ran.
    result.setdefault("duration_s", round(time.monotonic() - start_s, 2))
    _describe_job(result, job)

    record.publish(folder, result, attempt)
    shutil.rmtree(out / ".work", ignore_errors=True)
    return result


def _remove_unfinished_attempts(folder: Path) -> None:
    """Remove what killed runs left, but keep their times, which count as the study's compute."""
    for interrupted in record.interrupted_attempts(folder):
        attempt = interrupted["attempt"]
        write_json(folder / "history" / f"{attempt}.json", interrupted)
        shutil.rmtree(folder / "attempts" / attempt, ignore_errors=True)


def _measure(
    study: Study, job: Job, out: Path, *, scheduled: bool, submitted: dict[str, Any] | None
) -> record.Record:
    """Run the worker in the attempt's folder `out`, and add the fingerprint to its record."""
    runtime = _ready_runtime(study)
    downloads.fetch_all([job])

    # Read before the run: an edit made meanwhile must leave this result stale.
    fingerprints = fingerprint.Fingerprints(study, None if scheduled else runtime, submitted)
    inputs = fingerprints.inputs(job)
    code_digests = fingerprints.worker_code
    commits = provenance.commits(study.root, study.results)

    variables = tuning_variables()
    if job.named.hub:
        variables |= downloads.offline()
    variables |= _chosen_guard()
    secrets = Secrets(job_secrets.needed_by(study, job))
    launch = WorkerLaunch(
        study=study.model_copy(update={"jobs": []}),  # a host needs only the one job
        job=job,
        runtime=runtime,
        out=out,
        variables=variables,
        # A scheduler sets this variable on each node.
        visible_gpus=None if scheduled else os.environ.get("CUDA_VISIBLE_DEVICES"),
    )
    with _private_folder(launch) as private:
        result = _run_worker(launch, secrets, private, scheduled=scheduled)

    secret_digests = job_secrets.fingerprints(study, job, salt=out.name)
    if secret_digests:
        result["secrets"] = secret_digests
    result |= {"inputs": inputs, "fingerprint": digest(inputs)}
    imported = result.get("code", [])  # the worker names the files of torchrig that it imported
    result["code"] = {name: code_digests[name] for name in imported if name in code_digests}
    result["environment"] |= commits | _describe_runtime(study, runtime, scheduled)
    return result


def _ready_runtime(study: Study) -> Runtime:
    """Return the study's runtime, or raise if a job cannot start in it on this host."""
    runtime = engines.choose(study)
    if runtime.needs_build:
        version = cuda.choose(study.settings.container).version
        raise RigError(
            f"{runtime.name} has no image here. Run `snakemake --cores 1 image`, with "
            f"`container.cuda: {version}` if that is on another machine."
        )
    engines.require_suitable(study, runtime)
    return runtime


def _describe_job(result: record.Record, job: Job) -> None:
    """Add what the config says about the job to its record, even to one of a crash."""
    result |= {"uses": job.uses, "sweep": job.sweep, "params": result["params"] | job.params}
    for part in result["environment"].get("parts", []):
        part["params"] |= job.params
    if job.arm:
        result["arm"] = job.arm
    if job.named.models:
        result["models"] = job.named.models


def describe_devices(study: Study, runtime: Runtime) -> dict[str, Any]:
    """Ask torch, inside the runtime that jobs use, which devices it has."""
    require_torch(runtime)
    container = access(study, f"torchrig-{record.new_attempt()}")
    command = worker_command(runtime, container, "describe", f"--device={study.settings.device}")
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    try:
        devices: dict[str, Any] = json.loads(process.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        raise RigError(f"The worker does not start. {_diagnose(process.stderr)}") from None
    if "error" in devices:
        raise RigError(f"Config: {devices['error']}")
    return devices


def require_runnable(study: Study, jobs: list[Job], runtime: Runtime) -> None:
    """Raise now for any problem that would make every job crash."""
    require_torch(runtime)
    _chosen_guard()  # raises if the user names no known guard
    engines.require_suitable(study, runtime)
    for job in jobs:
        cluster.hosts(study, job, scheduled=False)  # raises if the config lists too few
        job_secrets.needed_by(study, job)  # raises if one is missing
        for commit in job.named.commits:
            checkouts.require(commit, study.root)
    if runtime.needs_build:
        gpu_access.require(study, runtime.name, may_pull=False)
        return

    device = study.settings.device
    if device == "cpu" or (device == "auto" and not machine.gpus_to_use()):
        return
    require_gpu_in_use(study, describe_devices(study, runtime))


def require_gpu_in_use(study: Study, devices: dict[str, Any]) -> None:
    """Raise if the host has a GPU that torch cannot use. `devices` is from `describe_devices`."""
    if devices["device"] != "cpu":
        return
    gpu = _expected_gpu(study)
    if gpu:
        build = {"torch": devices["torch"], "is_rocm_build": devices.get("is_rocm_build", False)}
        raise RigError(machine.unused_gpu(*gpu, **build))


def _expected_gpu(study: Study) -> list[str]:
    """Return [name, driver] of the GPU that `device: auto` ought to use, or an empty list."""
    return machine.first_gpu() if study.settings.device == "auto" else []


def require_torch(runtime: Runtime) -> None:
    if runtime.name == "host" and importlib.util.find_spec("torch") is None:
        why = f" ({runtime.note})" if runtime.note else ""
        raise RigError(
            f"Jobs would run on the host{why}, and this Python has no torch. "
            "Run `pip install torch torchvision`, or use a container."
        )


def _chosen_guard() -> dict[str, str]:
    """Return the variable with the user's choice of guard, or raise if it names no guard.

    The guard keeps a script from changing the user's files (docs/guard.md). Containers and other
    hosts do not inherit the variable, so it is passed to them.
    """
    guard = os.environ.get(GUARD_VARIABLE)
    if not guard:
        return {}
    if guard not in GUARDS:
        raise RigError(
            f"{GUARD_VARIABLE} is {guard!r}, which is no guard. {nearest(guard, GUARDS)}"
        )
    return {GUARD_VARIABLE: guard}


def _private_folder(launch: WorkerLaunch) -> AbstractContextManager[Path]:
    """Return a temporary folder for the files that hold secrets.

    It lies within the study if the job uses a container or other hosts, which see nothing else.
    """
    if launch.runtime.name == "host" and launch.job.nodes == 1:
        return temporary_folder()
    (launch.study.root / STATE).mkdir(parents=True, exist_ok=True)
    return temporary_folder(launch.study.root / STATE)


def _run_worker(
    launch: WorkerLaunch, secrets: Secrets, private: Path, *, scheduled: bool
) -> record.Record:
    """Run the worker on each of the job's hosts, and return its record without any secret."""
    study = launch.study
    job = launch.job
    log = launch.out / "log.txt"
    require_torch(launch.runtime)

    spec = _make_spec(launch, cluster.hosts(study, job, scheduled=scheduled))
    if secrets.values:
        spec = replace(spec, secrets_file=str(private / "secrets.json"))
        write_json(Path(spec.secrets_file), secrets.values)
    write_json(spec.scratch / "spec.json", asdict(spec))
    commands = _host_commands(launch, spec.hosts, private, scheduled=scheduled)

    try:
        launch.remove_container(0)  # a killed run may have left one
        with launch.watching_gpus(0) if job.nodes == 1 else nullcontext():
            problem = supervise(
                commands,
                cwd=study.root,
                variables=launch.variables,
                log=log,
                redact=secrets.redacted_log,
                timeout_s=job.timeout_s + START_UP_S,
                lock=spec.lock,
                elapsed=spec.scratch / record.ELAPSED,
                progress=Progress.for_job(study, job),
            )
    finally:
        launch.remove_container(0)

    # An engine's exit status cannot be trusted, so a job is judged by its record alone.
    if (spec.scratch / "record.json").exists():
        result = record.read(spec.scratch / "record.json")
    else:
        diagnosis = _diagnose(log.read_text(errors="replace"))
        reason = f"{problem or 'The worker left no record.'} {diagnosis}"
        result = record.blank(job.name, "crashed", reason)

    used_files.describe(result, study, job, launch.on_host, secrets, salt=launch.out.name)
    ran_users_code = bool(result["sources"] or job.named.commits or result["status"] == "crashed")
    job_secrets.redact_artifacts(launch.out, secrets, ran_users_code=ran_users_code)
    return record.without_secrets(result, secrets)


def _host_commands(
    launch: WorkerLaunch, hosts: list[str], private: Path, *, scheduled: bool
) -> list[list[str]]:
    """Return the command that starts the worker on each host."""
    if launch.job.nodes == 1:
        return [launch.command(0)]

    launch_file = private / "start.json"
    write_atomic(launch_file, launch.model_dump_json())
    program = [sys.executable, "-P", "-m", "torchrig.study.run.node", str(launch_file)]
    return [
        cluster.on_host(launch.study, launch.job, host, [*program, str(node)], scheduled=scheduled)
        for node, host in enumerate(hosts)
    ]


def _make_spec(launch: WorkerLaunch, hosts: list[str]) -> Spec:
    """Describe the job to the worker, and write out the commits that the job names."""
    study = launch.study
    job = launch.job
    settings = study.settings
    is_local = job.nodes == 1  # other hosts may have other numbers of cores
    core_limits = [limit for limit in (settings.threads, job.resources.cpus) if limit]
    files = [*job.named.code, *job.named.data]
    return Spec(
        name=job.name,
        file=str(as_seen_inside(launch.runtime, study.file(job))),
        root=str(study.root),
        out=str(launch.out),
        params=_expand_home(job.params, files),
        preset=settings.preset,
        device=settings.device,
        seed=settings.seed,
        ranks=job.ranks,
        repeats=job.repeats,
        threads=fingerprint.threads(study, job) if is_local else min(core_limits, default=0),
        cpus=machine.allowed_cpus() if is_local else [],
        timeout_s=job.timeout_s,
        hosts=hosts,
        expected_gpu=_expected_gpu(study),
        every_gpu=job.every_gpu,
        is_swept=bool(job.sweep),
        peak_tflops=settings.peak_tflops,
        models=_expand_home(job.named.models, files),
        checkouts={
            name: checkouts.export(name, study.root, launch.out / f".work/commit-{index}")
            for index, name in enumerate(dict.fromkeys(job.named.commits))
        },
    )


def _describe_runtime(study: Study, runtime: Runtime, scheduled: bool) -> dict[str, Any]:
    return {
        "runtime": runtime.name,
        "runtime_note": runtime.note,
        "image": locations.shorten(Path(runtime.image), study.root) if runtime.image else None,
        "image_id": runtime.image_id,
        "scheduled": scheduled,
        "variables": recorded_variables(),
    }


def _expand_home(value: Any, files: list[str]) -> Any:
    """Expand `~` in file names, since a container has another home folder."""
    if isinstance(value, dict):
        return {key: _expand_home(item, files) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand_home(item, files) for item in value]
    if isinstance(value, str):
        for file in files:
            if file.startswith("~/"):
                value = value.replace(file, str(Path.home()) + file[1:])
    return value


def _diagnose(log: str) -> str:
    """Explain a crash from the worker's output: any cause that we know, and its last lines."""
    sentences = [hint for symptom, hint in _HINTS.items() if symptom in log]
    remedy = gpu_access.remedy(log)
    if remedy:
        sentences.append(remedy)
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    if lines:
        sentences.append(f"Its last output: {' | '.join(lines[-3:])[-600:]}")
    return " ".join(sentences)
