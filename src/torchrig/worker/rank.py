"""Runs one rank: joins the process group, runs the experiment, and writes its result file."""

import faulthandler
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from torchrig.core import locations, parent_watchdog, record, secret_values, sources
from torchrig.core.errors import RigError
from torchrig.core.files import to_strict_json, write_json
from torchrig.core.record import Record, blank
from torchrig.core.spec import NO_GPUS, Spec
from torchrig.hardware import devices, gpu_watch
from torchrig.models.from_script import load as from_script
from torchrig.sandbox import watch
from torchrig.torch_internals import cuda
from torchrig.worker import heap, nccl_transport, verdicts
from torchrig.worker.contention_monitor import ContentionMonitor
from torchrig.worker.context import Context, Skipped
from torchrig.worker.experiment_file import run_experiment, runs_commands, take_script_models
from torchrig.worker.rendezvous import Rendezvous

_GPU_IS_TAKEN = (
    " The usual cause is a GPU in exclusive-process mode that another process has open, such as"
    " another rank. Keep each rank's tensors on ctx.device, and choose free GPUs with"
    " CUDA_VISIBLE_DEVICES."
)


@dataclass(frozen=True)
class Group:
    """One launch of a job's ranks, all on one type of device."""

    device: str
    ranks: int
    preset: str
    out: str  # the folder for artifacts
    scratch: str = ""  # the folder for the ranks' result files
    nodes: int = 1
    store: str = ""  # a folder on this host, where its ranks meet
    extends_curve: bool = False  # an earlier launch of this job has measured fewer ranks
    stands_in: bool = False  # these are CPU ranks in place of missing accelerators
    ends_at: float | None = None  # the time.time() at which timeout_s ends the job

    def result_file(self, rank: int) -> Path:
        return Path(self.scratch) / f"rank{rank}.json"

    def ranks_without_result(self) -> list[int]:
        return [rank for rank in range(self.ranks) if not self.result_file(rank).exists()]


def run_rank(spec: Spec, group: Group, rank: int) -> NoReturn:
    """Be one rank's process. However the experiment ends, write a result file and exit."""
    parent_watchdog.die_with_parent()
    parent_watchdog.kill_forks_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the supervisor asks a hung rank where it is

    result = blank(spec.name)
    try:
        _run(spec, group, rank, result)
    except Skipped as skip:
        result |= {"status": "skipped", "reason": str(skip)}
    except BaseException as error:
        # `at` tells which rank crashed first. `refused` tells our own errors from other crashes.
        result |= {"status": "crashed", "reason": _explain(error, spec), "at": time.time()}
        result["refused"] = isinstance(error, RigError)
        traceback.print_exc()

    sources.include(opened=watch.summary())
    result["params"] = to_strict_json(result["params"])
    result = record.without_secrets(result, secret_values.job_secrets())
    write_json(group.result_file(rank), result | sources.used(Path(spec.root)))

    is_ok = result["status"] == "ok"
    # Leaving early would cut the connections of a rank that is still receiving.
    while is_ok and group.ranks_without_result():
        time.sleep(0.02)
    sys.stdout.flush()
    sys.stderr.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0 if is_ok else 1)  # tearing down a process group can hang


def _run(spec: Spec, group: Group, rank: int, result: Record) -> None:
    """Set this rank up and run the experiment, which fills in `result`."""
    on_cuda = cuda.is_cuda(group.device)
    commands_open_the_gpu = on_cuda and runs_commands(spec)
    opens_device = not commands_open_the_gpu
    uses_nccl = on_cuda and group.ranks > 1 and opens_device
    nccl_log = nccl_transport.keep_log(Path(group.out), rank) if uses_nccl else None
    if spec.secrets_file:
        secret_values.set_for_job(json.loads(Path(spec.secrets_file).read_bytes()))
    from_script.share_between_ranks(spec.scratch / "scripts")
    if on_cuda:
        take_script_models(spec)  # before this rank opens its GPU
    ctx = _make_context(spec, group, rank, result, opens_device=opens_device)

    with devices.switches(tf32_matmul=False, tf32_conv=False):  # float32 means float32
        run_experiment(spec, ctx)
        if ctx.rendezvous:
            ctx.rendezvous.leave()
        # A queued kernel's error belongs to this run, unless a check has reported it already.
        if opens_device and not verdicts.failure(result["checks"]):
            devices.synchronize(ctx.device)

    blind_spot = ctx.contention.blind_spot() if ctx.contention else None
    if blind_spot:
        ctx.finding(blind_spot)
    if nccl_log:
        transport = nccl_transport.read(nccl_log)
        result["environment"]["place"]["transport"] = transport
        warning = nccl_transport.warning(transport)
        if warning:
            ctx.finding(warning, alarm=True)


def _make_context(
    spec: Spec, group: Group, rank: int, result: Record, *, opens_device: bool
) -> Context:
    """Take this rank's device and threads, join the other ranks, and seed the generators."""
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # as a DataLoader has in a script
    if group.device == "cpu":
        os.environ.update(NO_GPUS)
    ranks_per_host = group.ranks // group.nodes
    threads = max(1, spec.threads // ranks_per_host)
    torch.set_num_threads(threads)
    take_device = devices.select if opens_device else devices.without_opening
    device = take_device(group.device, rank % ranks_per_host)
    backend = _join_process_group(group, rank, device)

    random.seed(spec.seed)
    np.random.seed(spec.seed)
    torch.manual_seed(spec.seed)
    result["environment"] = {
        "hardware": devices.describe(device),
        "keeps_freed_memory": device.type == "cpu" and heap.keep_freed_memory(),
        "place": {
            "rank": rank,
            "host": spec.hosts[rank // ranks_per_host],
            "device": str(device),
            "threads": threads,
            "backend": backend,
        },
    }

    cpu_group: Any = dist.group.WORLD if backend == "gloo" else dist.new_group(backend="gloo")
    rendezvous = None
    if group.ranks > 1:
        rendezvous = Rendezvous(cpu_group.get_group_store(), rank, group.ranks)
    return Context(
        device=device,
        out=Path(group.out),
        preset=group.preset,
        seed=spec.seed,
        rank=rank,
        world_size=group.ranks,
        hosts=spec.hosts[: group.nodes],
        cores=spec.threads,
        oversubscribed=device.type == "cpu" and ranks_per_host > spec.threads,
        cpu_group=cpu_group,
        stands_in=group.stands_in,
        extends_curve=group.extends_curve,
        is_swept=spec.is_swept,
        peak_tflops={} if group.stands_in else spec.peak_tflops,
        checkouts=spec.checkouts,
        ends_at=group.ends_at or math.inf,
        partial_record=result,
        rendezvous=rendezvous,
        contention=_make_monitor(spec, device, rank, ranks_per_host),
    )


def _join_process_group(group: Group, rank: int, device: torch.device) -> str:
    """Set up torch.distributed, and return the name of its backend."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if device.type == "xla":
        backend = "gloo"  # XLA runs on one rank only
    if group.nodes > 1:
        dist.init_process_group(backend)  # torchrun has set the address and the rank
        return backend

    # Ranks on one host meet in a file and talk over loopback, so no port is open to the network.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(group.ranks))
    store = dist.FileStore(str(Path(group.store or group.scratch) / "store"), group.ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=group.ranks)
    return backend


def _make_monitor(
    spec: Spec, device: torch.device, rank: int, ranks_per_host: int
) -> ContentionMonitor:
    uuid = devices.nvidia_uuid(device)
    watch_folder = gpu_watch.folder_of(spec.scratch, rank // ranks_per_host)
    gpu = None
    if uuid and watch_folder.exists():
        gpu = gpu_watch.GpuWatchClient(watch_folder, uuid)
    cores = spec.threads
    if not devices.runs_on_cpu(device):
        # A rank that drives an accelerator needs a core for itself and one for its helpers.
        cores = min(cores, 2 * ranks_per_host)
    return ContentionMonitor(os.getppid(), cores, gpu)


def _explain(error: BaseException, spec: Spec) -> str:
    """Word an error for the record, with the deepest line of the user's code that led to it."""
    if isinstance(error, RigError):
        return str(error)
    text = f"{type(error).__name__}: {str(error).strip()[:1500]}"
    if "busy or unavailable" in text:
        text += _GPU_IS_TAKEN

    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    for file, line in reversed(places):
        path = sources.as_imported(file)
        if str(path) in sources.loaded:
            is_built_in = path.is_relative_to(locations.EXPERIMENTS)
            root = locations.BUNDLE if is_built_in else Path(spec.root)
            return f"{text} ({locations.shorten(path, root)}, line {line})"
    return text
