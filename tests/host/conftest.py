import json

import pytest
from studies import BASE, BASE_IMAGE, HOSTILE, Folder, in_container

from torchrig.core.locations import EXPERIMENT_NAMES

MINE = """
import getpass, time
from pathlib import Path
from helper import FACTOR

def run(ctx, *, n: int = 3, label: str = "plain"):
    print("as", getpass.getuser(), "in", Path.home() / "data", "from", Path.cwd())
    ctx.record("answer", n * FACTOR, unit="count", kind=label)
    ctx.check("is even", n * FACTOR % 2, 0, kind=label)
    ctx.finding(label)
    ctx.measure({"short": lambda: time.sleep(0.001), label: lambda: time.sleep(0.01)}, 0.5)
"""
OWN = f"""
  mine: {{uses: mine.py, label: {json.dumps(HOSTILE)}}}
  swept: {{uses: mine.py, sweep: {{n: [1, 2]}}}}
names: {{plain: α at 30 °C}}
figures:
  doubling: {{experiment: swept, metric: answer, x: n, series: kind}}
tables:
  answers: {{experiment: swept, metrics: [answer], rows: kind, columns: n}}
claims:
  - {{name: {json.dumps(HOSTILE)}, experiment: mine, metric: answer, min: 1.5}}
  - {{name: four, experiment: swept, metric: answer, labels: {{n: 2}}, value: 4, tolerance: 0}}
"""
SAMPLE = "python -m torchrig.features.script.sample"
BEYOND_DEFAULTS = {
    "convergence": "{target: 2, margin: 0.01}",
    "script": f"{{processes: 1, commands: {{a: {SAMPLE}, b: {SAMPLE}}}}}",
}
OWN_RULE = """
rule copy:
    input: "results/summary.csv"
    output: "copy.csv"
    shell: "cp {input} {output}"
"""


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "my stüdy")


def own_study(path):
    return (
        Folder(path)
        .write("mine.py", MINE)
        .write("helper.py", "import os\nFACTOR = int(os.environ.get('FACTOR', 2))\n")
        .write("stray.txt", "not used")
    )


@pytest.fixture(scope="session")
def smoke(tmp_path_factory):
    """Every built-in experiment, and a user's own. Tests must leave its records as they are."""
    study = own_study(tmp_path_factory.mktemp("smoke") / "my stüdy")
    entries = dict.fromkeys(EXPERIMENT_NAMES, "") | BEYOND_DEFAULTS
    text = "experiments:" + "".join(f"\n  {k}: {v}" for k, v in entries.items()) + OWN
    study.config(text, in_container("podman") if BASE_IMAGE else BASE)
    study.output = study.run("report", "paper")
    return study


@pytest.fixture(scope="session")
def archived(tmp_path_factory):
    """A small study of a user called alice, and its archive."""
    home = tmp_path_factory.mktemp("home") / "alice"
    study = own_study(home / "study").config(
        "experiments:\n  profiler: {modes: inference, model: ~/nets/net.py:build}"
        + OWN
        + "archive: {license: free for all}\n"
    )
    study.write(
        "../nets/net.py",
        "import torch\ndef build():\n    return torch.nn.Linear(4, 4), torch.randn(2, 4)\n",
    )
    with (study.path / "Snakefile").open("a") as snakefile:
        snakefile.write(OWN_RULE)
    study.env = {"HOME": str(home), "LOGNAME": "alice", "MY_TOKEN": "hunter2"}
    study.output = study.run("report", "archive", env=study.env)
    (study.archive,) = study.results.glob("archives/*.zip")
    return study
