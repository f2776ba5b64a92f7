"""The Snakemake internals that the adapter leans on."""

import tomllib
from types import SimpleNamespace

import pytest
import snakemake
from studies import ROOT

from torchrig.core.errors import RigError
from torchrig.study.adapter import hooks


def test_snakemake_is_pinned_to_what_is_tested():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    major, minor = hooks.TESTED.split(".")
    assert f"snakemake>={major}.{minor},<{major}.{int(minor) + 1}" in wanted
    assert snakemake.__version__.startswith(f"{hooks.TESTED}.")


def test_a_snakemake_without_an_internal_is_refused():
    with pytest.raises(RigError, match=r"has no Workflow\._prepare_dag.*pip install"):
        hooks.require_internals(SimpleNamespace(execute=None))
