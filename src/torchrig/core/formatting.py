"""Format numbers and terminal tables. A number gets no more digits than its interval supports.

`torchrig verify` formats the tables of old archives again and compares them byte for byte, so
`scale`, `plain`, `rounded`, `cell` and `quantity` must keep giving the same text for their rows.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchrig.core.record import doubt_kinds

Measurement = Mapping[str, Any]  # a record's row, or only its value, unit and bounds
MAX_COLUMN_WIDTH = 60  # a longer cell overflows, and does not widen the other lines
_UNITS_WITHOUT_SPACE = {"x": "×", "%": "%", "": ""}
# Each unit's multiples, the largest first.
_SCALES = {
    "s": [(1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"), (1.0, "B")],
}


def scale(unit: str, values: Iterable[float | None]) -> tuple[float, str]:
    """Return the divisor and the unit, such as ms or MiB, that suit the median of `values`."""
    magnitudes = sorted(abs(value) for value in values if value)
    if unit not in _SCALES or not magnitudes:
        return 1.0, "" if unit == "count" else unit

    median = magnitudes[len(magnitudes) // 2]
    for divisor, scaled_unit in _SCALES[unit]:
        if median >= divisor:
            return divisor, scaled_unit
    return _SCALES[unit][-1]


def scale_of(rows: Sequence[Measurement]) -> tuple[float, str]:
    """Return the divisor and the unit for a column or an axis of rows."""
    return scale(rows[0]["unit"], (row["value"] for row in rows))


def plain(value: Any, digits: int = 3) -> str:
    """Format any value without a unit. A fraction gets `digits` significant digits."""
    if value is None:
        return "n/a"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(plain(item) for item in value)
    if not isinstance(value, int | float):
        return str(value)

    # A whole number, or one with more than `digits` digits before its point, is shown in full.
    if abs(value) < 1e15 and (value == int(value) or abs(value) >= 10**digits):
        return f"{value:,.0f}"
    last_place = _leading_place(value) - digits + 1
    return _format_to_place(value, last_place, magnitude=abs(value))


def rounded(row: Measurement, divisor: float = 1.0) -> tuple[str, str | None, str | None]:
    """Format a row's value, low and high bound. The bounds are None if it has no interval.

    All three are rounded to the first significant digit of the interval's half-width, or to the
    second if the first is 1 or 2. The bounds are rounded outwards, so that the printed interval
    holds the computed one.
    """
    if row["value"] is None:
        return row.get("non_finite", "NaN"), None, None
    value = row["value"] if divisor == 1 else row["value"] / divisor
    if row.get("low") is None or row.get("high") is None:
        return plain(value), None, None

    low = row["low"] / divisor
    high = row["high"] / divisor
    width = high - low
    if width <= 1e-9 * abs(value):  # the samples were equal, apart from rounding
        return plain(float(f"{value:.15g}"), digits=4), None, None

    # An arm is the distance from the value to a bound, and the shorter one sets the digits. In a
    # lopsided interval it may be near zero, so a floor keeps that from giving too many digits.
    shorter_arm = min(high - value, value - low)
    floor = max(min(width / 4, abs(value) / 3), width / 1000)
    half_width = max(shorter_arm, floor)
    place = _leading_place(half_width / 3)  # a leading 1 or 2 moves down one place

    # The 1e-9 keeps a bound that is on a step, apart from float error, from moving to the next.
    step = 10.0**place
    low = math.floor(low / step + 1e-9) * step
    high = math.ceil(high / step - 1e-9) * step
    magnitude = max(abs(value), half_width)
    return (
        _format_to_place(value, place, magnitude),
        _format_to_place(low, place, magnitude),
        _format_to_place(high, place, magnitude),
    )


def cell(row: Measurement, divisor: float = 1.0) -> str:
    """Format a table's cell, whose unit is in the header: `12.3 [12.1, 12.6]`."""
    value, low, high = rounded(row, divisor)
    text = value if low is None else f"{value} [{low}, {high}]"
    return text + doubt_suffix(row)


def quantity(row: Measurement, *, interval: bool = True) -> str:
    """Format a row with its unit: `12.3 ms [12.1, 12.6]`."""
    divisor, unit = scale(row["unit"], [row["value"]])
    value, low, high = rounded(row, divisor)
    text = value + _UNITS_WITHOUT_SPACE.get(unit, f" {unit}")
    if interval and low is not None:
        text += f" [{low}, {high}]"
    return text + peak_phrase(row) + doubt_suffix(row)


def doubt_suffix(row: Measurement) -> str:
    """Name the doubts about a row, as in ` (busy)`."""
    kinds = doubt_kinds([row])
    return f" ({', '.join(kinds)})" if kinds else ""


def peak_phrase(row: Measurement) -> str:
    """Format the words that follow an MFU: ` of the datasheet bfloat16 peak`. Others have none."""
    return f" of the {row['peak']} peak" if row["unit"] == "%" and "peak" in row else ""


def amount(
    value: float | None, unit: str, low: float | None = None, high: float | None = None
) -> str:
    """Format a number with its unit, and its interval if it has one: `1.50 GiB`."""
    return quantity({"value": value, "unit": unit, "low": low, "high": high})


def percent(share: float) -> str:
    """Format a share of 1 as a percentage: `12.3%`. An extreme one stays a ratio: `2.0e-07`."""
    return f"{100 * share:.3g}%" if 1e-4 <= share < 9.995 else f"{share:.1e}"


def duration(micros: float) -> str:
    """Format a trace's microseconds, without trailing zeros: `1.5 ms`."""
    # Each limit is where three digits would round up to 1000.
    if abs(micros) >= 999.5e6:
        return f"{micros / 1e6:,.0f} s"
    if abs(micros) >= 999_500:
        return f"{micros / 1e6:.3g} s"
    if abs(micros) >= 999.5:
        return f"{micros / 1e3:.3g} ms"
    return f"{micros:.3g} µs"


def signed_duration(micros: float) -> str:
    return f"{'-' if micros < 0 else '+'}{duration(abs(micros))}"


def signed_bytes(change: float) -> str:
    return f"{'-' if change < 0 else '+'}{amount(abs(change), 'B')}"


def text_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1
) -> Iterator[str]:
    """Yield a table's indented lines. The first `labels` columns align left, the others right."""
    if not rows:
        return
    columns = zip(header, *rows, strict=True)
    widths = [min(MAX_COLUMN_WIDTH, max(map(len, column))) for column in columns]
    for row in (header, *rows):
        left = map(str.ljust, row[:labels], widths)
        right = map(str.rjust, row[labels:], widths[labels:])
        yield "  ".join(["", *left, *right]).rstrip()


def label_text(labels: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())


def _leading_place(value: float) -> int:
    """The power of ten of the first significant digit: 2 for 345, and -2 for 0.01."""
    return math.floor(math.log10(abs(value)) + 1e-12)


def _format_to_place(value: float, place: int, magnitude: float) -> str:
    """Format `value` down to the digit of 10**place. An extreme `magnitude` gets an exponent."""
    if 1e-3 <= magnitude < 1e15:
        decimals = max(0, -place)
        return f"{round(value, -place) + 0.0:,.{decimals}f}"  # adding 0.0 turns -0.0 into 0.0
    exponent = _leading_place(magnitude)
    decimals = max(0, exponent - place)
    return f"{value / 10.0**exponent:.{decimals}f}e{exponent}"
