"""Inputs that are accepted, and probably not what was meant, get a warning."""

from dataclasses import replace

import pytest
from made_traces import event, rank_file
from studies import ANSWER, results, row, torchrig

from torchrig.core import record
from torchrig.core.errors import RigError
from torchrig.core.files import write_json
from torchrig.features.profiler.traces.analyze import analyse_all
from torchrig.report import claims, sections
from torchrig.study.config.jobs import make_study
from torchrig.study.config.reading import load_settings
from torchrig.study.plan.fingerprint import Fingerprints


def test_a_name_that_matches_nothing():
    names = {"plian": "Ours", "plain": "Plain", "variant": "Variant", "time": "Latency", "8": "8"}
    found = results([row("time", 1.0, variant="plain", batch=8)])
    document = sections.document(replace(found, presentation={"names": names}))
    (warning,) = document.warnings
    assert "'plian' matches no" in warning and "Did you mean 'plain'?" in warning
    assert document.name_warnings == [warning]


@pytest.mark.parametrize("tolerance", [0.1, 10])
def test_a_tolerance_that_looks_like_a_percentage(tolerance):
    claim = {"name": "c", "experiment": "mine", "metric": "m", "value": 5, "tolerance": tolerance}
    found = results([row("m", 5, "count")], [claim])
    (judged,) = claims.judge_all(found)
    assert judged.verdict == "holds"
    for text in (str(judged), " ".join(sections.document(found).warnings)):
        assert ("allows 1000% either way. For 10%, write 0.1." in text) == (tolerance == 10)


def two_runs(folder, new="new/rank{}.json", old="old/rank{}.json"):
    return [
        [rank_file(folder, rank, event("gemm", 0, 10), name=name) for rank in range(2)]
        for name in (new, old)
    ]


@pytest.mark.parametrize(
    "names",
    [
        ("new/rank{}.json", "old/rank{}.json"),
        ("new-{}.json", "old-{}.json"),
        ("run2-rank{}.json", "run1-rank{}.json"),
    ],
)
def test_old_files_that_a_shell_pattern_put_on_the_new_side(tmp_path, names):
    new, old = two_runs(tmp_path, *names)
    assert not analyse_all(new, against=old)["warnings"]
    warning = analyse_all([*new, old[1]], against=old[:1])["warnings"][0]
    assert f"The new side has {old[1]}, which may belong to the old side" in warning


def test_diff_warns_of_a_stale_result(folder):
    study = folder.write("mine.py", ANSWER).config("experiments:\n  mine: {uses: mine.py}").study()
    found = record.blank("mine") | {"rows": [row("answer", 6, "count")]}
    found["inputs"] = Fingerprints(study, None).inputs(study.jobs[0])
    for place in (folder.results, folder.path / "before"):
        write_json(place / "mine/record.json", found)
    assert "Warning" not in torchrig("diff", folder.path / "before", folder.path)
    folder.write("mine.py", ANSWER.replace("* 2", "* 3"))
    said = torchrig("diff", folder.path / "before", folder.results)
    assert "In B, mine is stale (changed since it ran: experiment file)" in said
    assert "1 same" in said and "In A" not in said


@pytest.mark.parametrize("tolerance", [1, 10])
def test_a_tolerance_of_one_or_more_is_refused_only_in_a_new_run(folder, tolerance):
    claim = f"{{name: c, experiment: precision, metric: m, value: 5, tolerance: {tolerance}}}"
    folder.config(f"experiments: [precision]\nclaims: [{claim}]")
    with pytest.raises(RigError, match=r"claims\[0\].tolerance"):
        folder.study()
    settings = load_settings([folder.path / "config/config.yaml"])
    assert make_study(settings, folder.path, is_stored=True).jobs
