"""`diff --fail-on-regression` exits with 0 only if B is cleared."""

import json

import pytest
from studies import row
from typer.testing import CliRunner

from torchrig.cli import make_app
from torchrig.core import record
from torchrig.core.errors import RigError


def job(seconds, noise=0.001, **row_fields):
    samples = [seconds * (1 + noise * step) for step in range(-4, 5)]
    return record.blank("mine") | {"rows": [row("time", samples) | row_fields]}


def with_inputs(inputs):
    return job(1) | {"tables": {"Models": [{"model": "net", "inputs": inputs}]}}


def gate(folder, a, b, *options):
    """Return the exit status, and the error's text."""
    for side, result in (("a", a), ("b", b)):
        (folder / side / "mine").mkdir(parents=True)
        (folder / side / "mine/record.json").write_text(json.dumps(result))
    words = ["diff", str(folder / "a"), str(folder / "b"), "--fail-on-regression", *options]
    try:
        return CliRunner().invoke(make_app(), words, catch_exceptions=False).exit_code, ""
    except RigError as error:
        return 2, str(error)


REPEATED = {"runs": [3, 3, 3]}


@pytest.mark.parametrize(
    ("a", "b", "status"),
    [
        (job(1), job(1.05), 0),
        (job(1), job(0.75), 0),
        (job(1), job(1.12), 2),
        (job(1), job(2), 1),
        (job(1, **REPEATED), job(1.35, **REPEATED), 1),
        (job(1, **REPEATED), job(1.05, **REPEATED), 0),
        (job(1, **REPEATED), job(1.35), 2),
        (job(1, noise=0.1), job(1.35, noise=0.1), 2),
        (job(1, unit="samples/s"), job(0.75, unit="samples/s"), 2),
        (job(1, unit="samples/s"), job(1.35, unit="samples/s"), 0),
        (job(1), job(3, warnings=["busy: others ran"]), 2),
        (job(1), job(1, value=None, low=None, high=None, samples=[]), 1),
        (job(1), job(1) | {"status": "skipped", "reason": "It cannot run."}, 2),
        (with_inputs("8 x 4"), with_inputs("4 x 4"), 2),
        (with_inputs("8 x 4"), with_inputs("8 x 4"), 0),
    ],
)
def test_the_exit_status(tmp_path, a, b, status):
    assert gate(tmp_path, a, b)[0] == status


def test_an_open_slowdown_names_the_key_that_would_decide_it(tmp_path):
    status, error = gate(tmp_path, job(1), job(1.35))
    assert status == 2 and "repeats" in error and "35%" in error


@pytest.mark.parametrize(("spread", "status"), [("0.05", 1), ("0.5", 0), ("10", 2), ("nan", 2)])
def test_a_given_spread_decides_unless_it_is_no_fraction(tmp_path, spread, status):
    assert gate(tmp_path, job(1), job(1.35), "--spread", spread)[0] == status


def test_json_has_the_ratio_and_the_verdict(tmp_path):
    assert gate(tmp_path, job(1), job(2))[0] == 1
    words = ["diff", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]
    answer = json.loads(CliRunner().invoke(make_app(), words).stdout)
    (change,) = answer["changes"]
    assert (answer["regressions"], change["ratio"], change["verdict"]) == (1, 2, "regression")
