"""A study in a folder, driven as a user drives it. Also records that are made up for a test."""

import gzip
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
import zipfile
from dataclasses import asdict
from pathlib import Path

import psutil

from torchrig.core import record, stats
from torchrig.report.results.records import Results, read_folder
from torchrig.study import scaffold
from torchrig.study.config.jobs import make_study
from torchrig.study.config.reading import load_settings

ROOT = Path(__file__).resolve().parents[2]
BASE = "preset: smoke\ndevice: cpu\nruntime: host\n"
BASE_IMAGE = os.environ.get("TORCHRIG_TEST_BASE_IMAGE")
ANSWER = "def run(ctx, *, n: int = 3):\n    ctx.record('answer', n * 2, unit='count')\n"
HOSTILE = "=a_b 5% & #1 \\x <script>$y$ é|{"
WITHOUT_TORCH = (
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'torchvision']));"
    "from torchrig.cli import main; main()"
)


class Folder:
    def __init__(self, path):
        self.path, self.results = path, path / "results"
        scaffold.init(path)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))
        return self

    def config(self, text, base=BASE):
        return self.write("config/config.yaml", base + textwrap.dedent(text))

    def start(self, *words, cores=("--cores", "1"), env=None, prefix=()):
        return subprocess.Popen(
            [*prefix, sys.executable, "-P", "-m", "snakemake", *cores, *words],
            cwd=self.path,
            env=os.environ | (env or {}),
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
        )

    def run(self, *words, status=0, **options):
        """Gives the output."""
        process = self.start(*words, **options)
        output = process.communicate()[0]
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return output

    def record(self, key):
        return record.read(self.results / key / "record.json")

    def reported(self, name):
        """An entry's record, which for arms and seeds is drawn from those of all their runs."""
        return read_folder(self.results).reported[name]

    def attempts(self):
        files = [*self.results.glob("*/record.json"), *self.results.glob("*/*/record.json")]
        return {
            f.parent.relative_to(self.results).as_posix(): json.loads(f.read_bytes())["attempt"]
            for f in files
        }

    def study(self, **overrides):
        return make_study(load_settings([self.path / "config/config.yaml"], overrides), self.path)

    def processes(self):
        """Every process that works for this study."""
        every = psutil.process_iter(["cmdline", "cwd", "status"])
        own = (
            p
            for p in every
            if p.info["cwd"] == str(self.path)
            or str(self.path) in " ".join(p.info["cmdline"] or [])
        )
        return [p for p in own if p.info["status"] != "zombie"]


def in_container(engine):
    trust = ["--secret", f"id=ca,src={os.environ['PIP_CERT']}"] if "PIP_CERT" in os.environ else []
    container = {
        "base_image": BASE_IMAGE,
        "build_args": ["--pull=never", "--network", "host", *trust],
    }
    return f"preset: smoke\nruntime: {engine}\ncontainer: {json.dumps(container)}\n"


def torchrig(*words, status=0, cwd=None, torch=False):
    """The command's output. Unless asked otherwise, torch cannot be imported in it."""
    program = ["-m", "torchrig"] if torch else ["-c", WITHOUT_TORCH]
    done = subprocess.run(
        [sys.executable, *program, *map(str, words)], capture_output=True, text=True, cwd=cwd
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def published(folder):
    """All that lies under results/, with the archives and the gzip files unpacked."""
    contents = {}
    for path in filter(Path.is_file, folder.results.rglob("*")):
        contents[str(path)] = path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                contents |= {name: archive.read(name) for name in archive.namelist()}
    return {
        name: gzip.decompress(data) if name.endswith(".gz") else data
        for name, data in contents.items()
    }


def wait_for(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def row(metric, value, unit="s", **labels):
    """`value` is a number, or a list of samples."""
    found = {
        "metric": metric,
        "labels": labels,
        "unit": unit,
        "value": value,
        "low": None,
        "high": None,
        "samples": [],
    }
    return found | (
        asdict(stats.estimate(value)) | {"samples": value} if isinstance(value, list) else {}
    )


def results(rows, claims=(), **fields):
    return Results(Path(), {"mine": record.blank("mine") | {"rows": rows} | fields}, list(claims))
