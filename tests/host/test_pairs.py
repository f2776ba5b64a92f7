"""An author's table agrees with the paired ratio beside it."""

import pytest
from studies import results, row
from test_own_figures import configured, own

from torchrig.core import metrics
from torchrig.report import paper

DRIFT = [1.0, 1.5, 0.8, 1.3, 0.9, 1.6, 1.1, 0.7]  # of the machine, from round to round
TABLE = "tables: {t: {experiment: mine, metrics: [time, throughput], rows: variant%s}}"


def timed(ratios, work=1, ratio_fields=(), **baseline):
    rows = []
    for variant, factors, samples in (("a", [1] * len(DRIFT), 1), ("b", ratios, work)):
        times = [drift * factor for drift, factor in zip(DRIFT, factors, strict=True)]
        rows.append(row("time", times, variant=variant))
        rows.append(row("throughput", [samples / t for t in times], "samples/s", variant=variant))
    ratio = row("time_ratio", list(ratios), "x", variant="b", **baseline) | dict(ratio_fields)
    return results([*rows, ratio | {"verdict": metrics.verdict(ratio)}])


def bold(found):
    table = own(TABLE % ", bold: true", found)
    return [{table.rows[line][0] for line, at in table.bold if at == column} for column in (1, 2)]


@pytest.mark.parametrize("baseline", [{"baseline": "a"}, {}])
@pytest.mark.parametrize(
    ("ratios", "best"), [([1.21] * 8, {"a"}), ([0.8] * 8, {"b"}), ([0.9, 1.1] * 4, {"a", "b"})]
)
def test_bold_follows_the_paired_ratio_where_the_intervals_overlap(ratios, best, baseline):
    assert bold(timed(ratios, **baseline)) == [best, best]


def test_a_ratio_of_steps_says_nothing_of_the_rates_of_unequal_work():
    assert bold(timed([1.21] * 8, work=1.3, baseline="a")) == [{"a"}, {"a", "b"}]


def test_a_ratio_for_each_sample_says_nothing_of_the_steps():
    found = timed([1.21] * 8, ratio_fields={"per": "sample"}, baseline="a")
    assert bold(found) == [{"a", "b"}, {"a"}]


def test_a_ratio_to_another_baseline_is_not_used():
    assert bold(timed([1.21] * 8, baseline="c")) == [{"a", "b"}] * 2


@pytest.mark.parametrize(("baseline", "line", "time"), [("a", 1, 1.21), ("b", 0, 1 / 1.21)])
def test_a_relative_value_is_the_paired_ratio(baseline, line, time):
    table = own(TABLE % f", baseline: {baseline}", timed([1.21] * 8, baseline="a"))
    for column, expected in ((1, time), (2, 1 / time)):
        assert list(table.numbers[column][line].values()) == pytest.approx([expected] * 3)


def test_an_early_archives_table_is_redrawn_as_it_was():
    found = configured(TABLE % ", bold: true", timed([1.21] * 8, baseline="a"))
    texts = [paper.number_files(found, layout)["tables/t.tex"] for layout in (4, 5)]
    assert [text.count("textbf") for text in texts] == [4, 2]


@pytest.mark.parametrize(("gain", "best"), [(1 / 1.21, {"a"}), (2 / 1.21, {"a", "b"})])
def test_a_speed_up_counts_only_for_the_times_that_it_is_the_ratio_of(gain, best):
    found = timed([1.21] * 8)
    found.records["mine"]["rows"][-1] = row("speedup", [gain] * 8, "x", variant="b")
    assert bold(found) == [best, best]
