"""Runs one rank: joins the process group, runs the experiment, and writes its result file."""

import faulthandler
import inspect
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
from torchrig.core.files import from_strict_json, to_strict_json, write_json
from torchrig.core.record import Record, blank
from torchrig.core.signature import MODEL_OPTIONS, Signature, read_signature
from torchrig.core.spec import NO_GPUS, Spec
from torchrig.hardware import devices, gpu_watch
from torchrig.params import DefinedModel
from torchrig.sandbox import cached_reads, watch
from torchrig.worker import heap, nccl_transport
from torchrig.worker.contention_monitor import ContentionMonitor
from torchrig.worker.context import Context, Skipped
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
    out: str
    scratch: str
    nodes: int = 1
    store: str = ""  # a folder on this host, where its ranks meet
    extends_curve: bool = False
    stands_in: bool = False  # these are CPU ranks in place of missing accelerators
    ends_at: float | None = None  # the time.time() at which timeout_s ends the job

    def result_file(self, rank: int) -> Path:
        return Path(self.scratch) / f"rank{rank}.json"


def run_rank(spec: Spec, group: Group, rank: int) -> NoReturn:
    parent_watchdog.die_with_parent()
    parent_watchdog.kill_forks_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # the supervisor asks a hung rank where it is
    found = blank(spec.name)
    uses_nccl = group.device == "cuda" and group.ranks > 1
    nccl_log = nccl_transport.keep_log(Path(group.out), rank) if uses_nccl else None
    try:
        if spec.secrets_file:
            secret_values.set_for_job(json.loads(Path(spec.secrets_file).read_bytes()))
        ctx = _join(spec, group, rank, found)
        with devices.switches(tf32_matmul=False, tf32_conv=False):  # float32 means float32
            _run_experiment(spec, ctx)
        if ctx.contention and (blind_spot := ctx.contention.blind_spot()):
            ctx.finding(blind_spot)
        if nccl_log:
            transport = found["environment"]["place"]["transport"] = nccl_transport.read(nccl_log)
            if warning := nccl_transport.warning(transport):
                ctx.finding(warning, alarm=True)
    except Skipped as skip:
        found |= {"status": "skipped", "reason": str(skip)}
    except BaseException as error:
        found |= {"status": "crashed", "reason": _explain(error, spec), "at": time.time()}
        found["refused"] = isinstance(error, RigError)
        traceback.print_exc()
    sources.include(opened=watch.summary())
    found["params"] = to_strict_json(found["params"])
    found = record.without_secrets(found, secret_values.of_job())
    write_json(group.result_file(rank), found | sources.used(Path(spec.root)))
    if found["status"] == "ok":
        _wait_for_peers(group)
    sys.stdout.flush()
    sys.stderr.flush()
    for child in multiprocessing.active_children():
        child.kill()
    os._exit(0 if found["status"] == "ok" else 1)  # tearing down a process group can hang


def _join(spec: Spec, group: Group, rank: int, found: Record) -> Context:
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # as a DataLoader has in a script
    if group.device == "cpu":
        os.environ.update(NO_GPUS)
    per_node = group.ranks // group.nodes
    threads = max(1, spec.threads // per_node)
    torch.set_num_threads(threads)
    device = devices.select(group.device, rank % per_node)
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if device.type == "xla":
        backend = "gloo"  # XLA runs on one rank only
    if group.nodes > 1:
        dist.init_process_group(backend)  # torchrun has said where, and who this is
    else:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(group.ranks))
        store = dist.FileStore(str(Path(group.store or group.scratch) / "store"), group.ranks)
        dist.init_process_group(backend, store=store, rank=rank, world_size=group.ranks)
    random.seed(spec.seed)
    np.random.seed(spec.seed)
    torch.manual_seed(spec.seed)
    found["environment"] = {
        "hardware": devices.describe(device),
        "keeps_freed_memory": device.type == "cpu" and heap.keep_freed_memory(),
        "place": {
            "rank": rank,
            "host": spec.hosts[rank // per_node],
            "device": str(device),
            "threads": threads,
            "backend": backend,
        },
    }
    on_cpu: Any = dist.group.WORLD if backend == "gloo" else dist.new_group(backend="gloo")
    ctx = Context(
        device=device,
        out=Path(group.out),
        preset=group.preset,
        seed=spec.seed,
        rank=rank,
        world_size=group.ranks,
        cores=spec.threads,
        oversubscribed=device.type == "cpu" and per_node > spec.threads,
        cpu_group=on_cpu,
        found=found,
        extends_curve=group.extends_curve,
        peak_tflops={} if group.stands_in else spec.peak_tflops,
        hosts=spec.hosts[: group.nodes],
        ends_at=group.ends_at or math.inf,
        checkouts=spec.checkouts,
    )
    uuid, watch = devices.nvidia_uuid(device), gpu_watch.folder_of(spec.scratch, rank // per_node)
    gpu = gpu_watch.GpuWatchClient(watch, uuid) if uuid and watch.exists() else None
    # A rank that drives an accelerator needs a core for itself and one for its helpers.
    cores = spec.threads if devices.runs_on_cpu(device) else min(spec.threads, 2 * per_node)
    ctx.contention = ContentionMonitor(os.getppid(), cores, gpu)
    if group.ranks > 1:
        ctx.rendezvous = Rendezvous(on_cpu.get_group_store(), rank, group.ranks)
    return ctx


def _run_experiment(spec: Spec, ctx: Context) -> None:
    os.chdir(spec.root)
    sources.watch(lambda path, *_: _watch_if_users_code(Path(path), spec))
    cached_reads.install()
    sys.path.append(spec.root)
    file = Path(spec.file)
    sys.argv[:] = [spec.file]  # a user's file that calls argparse must not read the worker's
    run = sources.load_file(file).run
    signature = read_signature(file)
    defaults: dict[str, Any] = {
        name: parameter.default
        for name, parameter in inspect.signature(run).parameters.items()
        if parameter.default is not parameter.empty
    }
    defaults |= dict.fromkeys(signature.implied)
    params = signature.presets.get(ctx.preset, {}) | from_strict_json(spec.params)
    ctx.found["params"], ctx.configured = defaults | params, frozenset(spec.params)
    model_args = params.pop("model_args", {}) if signature.takes_model_args else {}
    params = _with_secrets(params, signature)
    for name, parameter in signature.parameters.items():
        if parameter.is_of("Model") and name in ctx.found["params"]:
            params[name] = _defined(
                ctx.found["params"][name], from_strict_json(spec.models), model_args
            )
    ctx.model_options = {name: (defaults | params).get(name) for name in MODEL_OPTIONS}
    run(ctx, **{name: value for name, value in params.items() if name not in signature.implied})
    if ctx.rendezvous:
        ctx.rendezvous.leave()
    devices.synchronize(ctx.device)  # a queued kernel's error belongs to this run


def _watch_if_users_code(loaded: Path, spec: Spec) -> None:
    """Our own code reads only what the config names, so it is spared the cost of the watch.

    Where the checkout is the study, the user's experiments lie beside ours.
    """
    if not loaded.is_relative_to(locations.EXPERIMENTS) or Path(spec.root) == locations.BUNDLE:
        watch.start()


def _with_secrets(params: dict[str, Any], signature: Signature) -> dict[str, Any]:
    """Commands and models become labels, so they keep their placeholders until they are run."""
    secrets = secret_values.of_job()
    return {
        name: value
        if signature.has(name, "Command") or signature.has(name, "Model")
        else secrets.revealed(value)
        for name, value in params.items()
    }


def _defined(model: Any, definitions: dict[str, Any], model_args: dict[str, Any]) -> Any:
    """A model's name, or a list of them, with what the config says of each."""
    if isinstance(model, list | tuple):
        return type(model)(_defined(each, definitions, model_args) for each in model)
    if not isinstance(model, str):
        return model
    if model in definitions:
        return DefinedModel(model, **definitions[model])
    return DefinedModel(model, args=model_args) if model_args else model


def _wait_for_peers(group: Group) -> None:
    """Leaving early would cut the connections of a rank that is still receiving."""
    while not all(group.result_file(rank).exists() for rank in range(group.ranks)):
        time.sleep(0.02)


def _explain(error: BaseException, spec: Spec) -> str:
    """The error, and the deepest line of the user's own code that led to it."""
    if isinstance(error, RigError):
        return str(error)
    places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
    own = [(sources.as_imported(file), line) for file, line in places]
    own = [(path, line) for path, line in own if str(path) in sources.loaded]
    text = f"{type(error).__name__}: {str(error).strip()[:1500]}"
    if "busy or unavailable" in text:
        text += _GPU_IS_TAKEN
    if not own:
        return text
    path, line = own[-1]
    built_in = path.is_relative_to(locations.EXPERIMENTS)
    root = locations.BUNDLE if built_in else Path(spec.root)
    return f"{text} ({locations.shorten(path, root)}, line {line})"
