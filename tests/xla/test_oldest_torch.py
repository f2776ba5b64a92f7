"""Every experiment on a CPU under the oldest torch that we allow, which is torch-xla's."""

import re

import pytest
import torch
from jobs import rows, run_ok

from torchrig.core import locations
from torchrig.core.signature import read_signature

OLDEST = re.search(r'"torch>=([\d.]+)"', (locations.BUNDLE / "pyproject.toml").read_text())[1]
pytestmark = pytest.mark.skipif(
    not torch.__version__.startswith(f"{OLDEST}."), reason=f"needs torch {OLDEST}"
)


@pytest.mark.parametrize("name", locations.EXPERIMENT_NAMES)
def test_each_experiment_passes_its_checks(tmp_path, name):
    ranks = read_signature(locations.builtin_experiments()[name]).ranks
    assert run_ok(tmp_path, name, ranks=ranks)["rows"]


def test_a_step_can_be_compiled(tmp_path):
    found = run_ok(tmp_path, "training", params={"model": ["mlp"], "variants": ["compile"]})
    assert rows(found, "time", variant="compile")
