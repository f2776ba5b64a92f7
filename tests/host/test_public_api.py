"""The names that docs/api.md promises exist, and the examples need no others."""

import ast
import re
from importlib import import_module

import pytest
from jobs import run_ok, value
from studies import ROOT

from torchrig.core.errors import RigError

STEP_MEMORY = ROOT / "examples/own-model/experiments/step_memory.py"


def promised():
    """Map each module to its names. The first table lists those of the top level."""
    names = {"torchrig": set()}
    for line in (ROOT / "docs/api.md").read_text().splitlines():
        if line.startswith("| `") and "import" not in line:
            first, second = (re.findall(r"`([\w.]+)`", cell) for cell in line.split("|")[1:3])
            if first[0].startswith("torchrig."):
                names[first[0]] = set(second)
            else:
                names["torchrig"].update(first)
    return names


@pytest.mark.parametrize(("module", "names"), promised().items())
def test_every_promised_name_exists_and_none_is_offered_unpromised(module, names):
    imported = import_module(module)
    assert names and all(hasattr(imported, name) for name in names)
    assert set(getattr(imported, "__all__", names)) == names


@pytest.mark.parametrize("file", sorted(ROOT.glob("examples/*/*/*.py")), ids=lambda file: file.stem)
def test_the_examples_import_only_promised_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torchrig"):
            assert {alias.name for alias in node.names} <= promised()[node.module]


def test_an_experiment_gets_the_entrys_model_options_without_declaring_them(folder):
    source = STEP_MEMORY.read_text() + "        ctx.record('samples', work.samples)\n"
    folder.write("mine.py", source).config("experiments: {mine: {uses: mine.py, batch: 3}}")
    (job,) = folder.study().jobs
    found = run_ok(folder.path, source, params=job.params)
    assert value(found, "samples") == 3 and value(found, "peak_memory") > 0
    assert [line["model"] for line in found["tables"]["Models"]] == ["mlp"]


def test_an_experiment_that_would_ignore_those_options_is_not_given_them(folder):
    folder.write("mine.py", "def run(ctx, *, model: Model = 'mlp'): ...")
    with pytest.raises(RigError, match=r"unknown parameter experiments\.mine\.batch"):
        folder.config("experiments: {mine: {uses: mine.py, batch: 3}}").study()
