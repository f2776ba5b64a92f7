"""Runs one job through the worker alone, and picks things out of its record."""

import json
import multiprocessing
import os
import subprocess
import sys
import textwrap
from dataclasses import asdict
from pathlib import Path

from torchrig.core import locations
from torchrig.core.spec import Spec

WORKER = ("-m", "torchrig.worker")


def run_job(folder, experiment, *, program=WORKER, env=None, **fields):
    """`experiment` is a built-in name, or source code."""
    file = locations.builtin_experiments().get(experiment, folder / "mine.py")
    if not file.is_relative_to(locations.EXPERIMENTS):
        file.write_text(textwrap.dedent(experiment))
    fields = {"preset": "smoke", "device": "cpu", "threads": 2} | fields
    spec = Spec(file.stem, str(file), str(folder), str(folder / "out"), **fields)
    spec.scratch.mkdir(parents=True)
    (spec.scratch / "spec.json").write_text(json.dumps(asdict(spec)))
    words, log = ["job", str(spec.scratch / "spec.json")], folder / "worker.log"
    if program == WORKER and not env:
        status = in_a_warm_process(words, log)
    else:
        with log.open("w") as file:
            command, env = [sys.executable, *program, *words], os.environ | (env or {})
            status = subprocess.run(command, stdout=file, stderr=file, env=env).returncode
    assert status == 0, log.read_text()
    return json.loads((spec.scratch / "record.json").read_text()) | {"log": log.read_text()}


def in_a_warm_process(words, log):
    """A fork of one that has imported torch, which would be most of a small job's time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "torchvision"])
    process = context.Process(target=as_the_worker, args=(words, log, dict(os.environ)))
    process.start()
    process.join()
    return process.exitcode


def as_the_worker(words, log, env):
    from torchrig.worker.__main__ import main

    os.environ.update(env)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv[1:] = words
    main()


def on_npus(count, unlike=""):
    program = [str(Path(__file__).parent / "worker/on_second_device.py")]
    return {
        "program": program,
        "env": {"NPU_DEVICES": str(count), "NPU_UNLIKE": unlike},
        "device": "auto",
    }


def gpu_variables(folder, count=1, memory=2**31, **switches):
    """The environment in which every Python process gets simulated GPUs as it imports torch."""
    plug_in = folder / "plug-in/simulated_gpu-0.dist-info"
    plug_in.mkdir(parents=True, exist_ok=True)
    (plug_in / "METADATA").write_text("Name: simulated_gpu\nVersion: 0\n")
    (plug_in / "entry_points.txt").write_text("[torch.backends]\ngpu = simulated_gpu:install\n")
    folders = [plug_in.parent, Path(__file__).parent / "worker", os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "GPU_DEVICES": str(count),
        "GPU_MEMORY": str(memory),
        **{f"GPU_{name.upper()}": str(folder) for name, is_on in switches.items() if is_on},
    }


def on_gpus(folder, *args, **options):
    return {"env": gpu_variables(folder, *args, **options), "device": "auto"}


def run_ok(folder, experiment, **fields):
    found = run_job(folder, experiment, **fields)
    assert found["status"] == "ok", f"{found['reason']}\n{found['log'][-3000:]}"
    return found


def rows(found, metric, **labels):
    return [
        r for r in found["rows"] if r["metric"] == metric and labels.items() <= r["labels"].items()
    ]


def value(found, metric, **labels):
    (row,) = rows(found, metric, **labels)
    return row["value"]


def caught(found):
    return {check["name"] for check in found["checks"] if check["control"] and check["passed"]}


def omitted(found):
    return {each["what"]: each["reason"] for each in found["omitted"]}
