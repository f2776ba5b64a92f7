"""What a run prints: each warning and each error once, whichever targets meet it."""

import pytest
from studies import Folder, results, torchrig

from torchrig.study import summary

NOISY = """
def run(ctx, *, n: int = 1):
    open("notes.txt").close()
    ctx.finding("the fan is loud", alarm=True)
    ctx.finding("the fan is loud", alarm=True)
    ctx.omit("float8", "no such unit")
    ctx.record("answer", n, unit="count", kind="模型")
"""
CONFIG = """
experiments:
  a: {uses: mine.py, sweep: {n: [1, 2]}}
figures:
  answers: {experiment: a, metric: answer, x: n, series: kind}
claims:
  - {name: large, experiment: a, metric: answer, labels: {n: 1}, min: 5}
"""
UNDECLARED = "(data that is not declared): notes.txt"


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    study = Folder(tmp_path_factory.mktemp("noisy")).write("mine.py", NOISY).write("notes.txt", "")
    study.output = study.config(CONFIG).run("report", "paper", "archive")
    return study


@pytest.mark.parametrize("text", ["the fan is loud", UNDECLARED, "Claim 'large'", "Figures lack"])
def test_each_warning_is_printed_once(noisy, text):
    assert noisy.output.count(text) == 1, noisy.output


def test_a_step_that_fails_hides_no_warning_and_prints_its_error_once(noisy):
    claims = "claims=[{name: lost, experiment: a, metric: nothing, min: 1}]"
    output = noisy.run("paper", "--config", claims, status=1)
    assert output.count("the fan is loud") == output.count("Claim 'lost'") == 1, output


def test_a_job_that_only_a_rule_of_the_users_needs_still_gives_its_warnings(noisy):
    rule = '\nrule mine:\n    input: rules.a.input\n    shell: "true"\n'
    noisy.write("own.smk", (noisy.path / "Snakefile").read_text() + rule)
    assert noisy.run("mine", "--snakefile", "own.smk").count("the fan is loud") == 1


def test_warnings_that_are_not_printed_are_counted():
    findings = [{"text": f"alarm {n}", "alarm": True} for n in range(5)]
    found, printed = results([], findings=findings).records["mine"], {}
    assert "alarm 2\n    ! The report has 2 more warnings." in summary.line("a", found, printed)
    second = summary.line("b", found, printed)
    assert "alarm 4" in second and "alarm 0" not in second and "3 warnings with a." in second


def test_the_archive_is_redrawn_whole_by_verify_which_gives_each_verdict_once(noisy):
    (archive,) = noisy.results.glob("archives/*.zip")
    output = torchrig("verify", archive, "--config", "seed=1", status=1)  # its claim fails
    assert "--config has no effect without --rerun" in output
    assert "Report, tables and paper files: redrawn from the records." in output
    assert "Config, code and data: as the records give them." in output
    assert output.count("Claim 'large': fails") == 1 and "Not checked" not in output
