import pytest

from torchrig.core import formatting
from torchrig.worker.timing.engine import Timings


@pytest.mark.parametrize(
    ("share", "text"), [(0.12345, "12.3%"), (1e-4, "0.01%"), (2e-7, "2.0e-07"), (9.999, "1.0e+01")]
)
def test_a_share_is_a_percentage_unless_it_is_extreme(share, text):
    assert formatting.percent(share) == text


@pytest.mark.parametrize(
    ("micros", "text"), [(0.5, "0.5 µs"), (999.6, "1 ms"), (1500, "1.5 ms"), (2e9, "2,000 s")]
)
def test_a_duration_gets_the_unit_that_suits_it(micros, text):
    assert formatting.duration(micros) == text


def test_a_terminal_table_aligns_labels_left_and_numbers_right():
    lines = formatting.text_table(["op", "calls"], [["matmul", "7"], ["add", "1,200"]])
    assert list(lines) == ["  op      calls", "  matmul      7", "  add     1,200"]
    assert not list(formatting.text_table(["op", "calls"], []))


def test_timings_print_as_the_report_does_even_with_one_sample():
    timings = Timings({"old": [0.002], "new": [0.003]}, {}, {"old": [], "new": []}, {})
    assert str(timings) == "old: 2 ms\nnew: 3 ms, 1.50× inconclusive"
