"""The command line of the worker, which is the process that runs one job and starts its ranks.

It may run in a container, so it imports nothing from `torchrig.study`, which starts it.

python -m torchrig.worker job SPEC.json      one job of a study
python -m torchrig.worker describe           the devices, as JSON
python -m torchrig.worker run [NAME ...]     built-in experiments, without Snakemake
"""

import argparse
import gc
import json
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

from torchrig.core import locations, record
from torchrig.core.errors import RigError
from torchrig.core.files import write_json
from torchrig.core.signature import read_signature
from torchrig.core.spec import NO_GPUS, PRESETS, THREAD_VARIABLES, Spec
from torchrig.hardware import gpu_watch, machine
from torchrig.sandbox import watch


def main() -> None:
    parser = _make_parser()
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the ranks are stopped
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's library logs nothing

    if args.command == "job":
        spec = Spec(**json.loads(args.spec.read_bytes()))
        if args.node == 0:
            write_json(spec.scratch / "record.json", _run(spec))
        else:
            _follow_node_zero(spec, args.node)
    elif args.command == "describe":
        print(json.dumps(_describe(args.device)))
    else:
        unknown = set(args.names) - set(locations.builtin_experiments())
        if unknown:
            parser.error(f"no built-in experiment is called {', '.join(sorted(unknown))}")
        sys.exit(_run_builtins(args))


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torchrig.worker")
    commands = parser.add_subparsers(dest="command", required=True)

    job = commands.add_parser("job")
    job.add_argument("spec", type=Path)
    job.add_argument("--node", type=int, default=0)

    describe = commands.add_parser("describe")
    describe.add_argument("--device", default="auto")

    run = commands.add_parser("run")
    run.add_argument("names", nargs="*", metavar="NAME", help="default: all built-in experiments")
    run.add_argument("--preset", choices=("auto", *PRESETS), default="auto")
    run.add_argument("--device", default="auto")
    run.add_argument("--ranks", type=int, help="default: each experiment's own")
    run.add_argument("--results", type=Path, default=Path("results"))
    return parser


def _follow_node_zero(spec: Spec, node: int) -> None:
    """Be the worker on a further host, which starts the ranks that node 0 asks for."""
    from torchrig.worker import multi_node

    watch.serve_ranks(spec.root)
    with gpu_watch.running(spec.scratch, node, spec.device):
        multi_node.follow(spec, node)


def _run(spec: Spec) -> record.Record:
    """Set the environment that torch reads as it loads, and only then import it and run the job."""
    spec = replace(spec, threads=spec.threads or machine.allowed_cores())
    # `snakemake --cores 1` sets these to 1, and the libraries read them as they load.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(spec.threads)))
    if spec.device == "cpu":
        os.environ.update(NO_GPUS)
    if spec.cpus and set(spec.cpus) < set(machine.allowed_cpus()):
        os.sched_setaffinity(0, spec.cpus)
    gc.disable()  # walking torch's objects as they appear is a quarter of its import time
    from torchrig.worker.job import run_job

    gc.freeze()
    gc.enable()
    watch.serve_ranks(spec.root)
    with gpu_watch.running(spec.scratch, 0, spec.device):
        return run_job(spec)


def _describe(wanted: str) -> dict[str, object]:
    import torch

    from torchrig.hardware import devices

    try:
        device_type = devices.choose_type(wanted)
        devices.require_kernels(device_type)
    except RigError as error:
        return {"error": str(error)}
    return {
        "torch": torch.__version__,
        "is_rocm_build": bool(torch.version.hip),
        "device": device_type,
        "count": devices.count(device_type),
        "hardware": devices.describe(devices.without_opening(device_type, 0)),
    }


def _run_builtins(args: argparse.Namespace) -> int:
    """Run each named experiment with its defaults and store its record. Return the exit status."""
    files = locations.builtin_experiments()
    statuses = set()
    for name in args.names or files:
        attempt = record.new_attempt()
        folder = args.results.resolve() / name
        signature = read_signature(files[name])
        spec = Spec(
            name=name,
            file=str(files[name]),
            root=str(Path.cwd()),
            out=str(folder / "attempts" / attempt),
            preset=args.preset,
            device=args.device,
            ranks=args.ranks or signature.ranks,
            every_gpu=signature.every_gpu and not args.ranks,
            threads=0,  # all the cores that this process may use
            expected_gpu=machine.first_gpu() if args.device == "auto" else [],
        )
        result: record.Record = _run(spec) | {"uses": name}
        result["environment"] |= {"runtime": "host", "image_id": None}
        shutil.rmtree(spec.scratch, ignore_errors=True)
        # These are for a fingerprint, which this record lacks.
        for key in ("code", "globbed", "opened", "roots", "searched"):
            result.pop(key, None)
        record.publish(folder, result, attempt)
        print(f"{name}: {result['status']} {result['reason'] or ''}", flush=True)
        statuses.add(result["status"])
    return 1 if statuses & {"failed", "crashed"} else 0


if __name__ == "__main__":
    main()
