"""The result of a forecast, and how it is printed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torchrig.core.formatting import amount, text_table
from torchrig.features.forecast.fitted import EAGER, TIME_RANGES
from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.memory import Memory
from torchrig.features.forecast.step import StageBlocks
from torchrig.features.forecast.step_time import Time

RESERVE = 1.2  # the allocator's reserve was 15 to 20% above the tensors in published Llama runs
FITS = ("yes", "tight", "no")  # the verdicts on memory, best first
MOST_SHOWN = 10
_OVERHEADS = {
    "communication": "communication that does not overlap with compute",
    "bubble": "the pipeline bubble",
    "host": "the host, which cannot launch operators fast enough",
}


@dataclass(frozen=True)
class Forecast:
    """The forecast for one layout. Its ranges start from the errors on published runs."""

    chosen: ParallelLayout
    time: Time
    memory: Memory
    fits: str  # one of FITS
    samples: int  # in a step
    tokens: int | None
    ideal_s: float  # the step's FLOPs at the peak rate of all the GPUs
    peak: str = ""  # the source and dtype of that rate
    time_range: tuple[float, float] = TIME_RANGES[EAGER]  # as multiples of its step
    offloaded_bytes: float = 0  # activations that wait in the host's memory
    stage_blocks: StageBlocks = ()

    @property
    def layout(self) -> dict[str, Any]:
        return self.chosen.as_dict()

    @property
    def step_s(self) -> float:
        return float(self.time.total)

    @property
    def step_range_s(self) -> tuple[float, float]:
        low, high = self.time_range
        return low * self.step_s, high * self.step_s

    @property
    def tokens_per_s(self) -> float | None:
        return None if self.tokens is None else self.tokens / self.step_s

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.step_s

    @property
    def mfu(self) -> float:
        """The model FLOPs utilization, in percent."""
        return 100 * self.ideal_s / self.step_s

    def rate_range(self, rate: float) -> tuple[float, float]:
        """Return the range around a `rate`, such as `tokens_per_s` or `mfu`."""
        low, high = self.time_range
        return rate / high, rate / low

    @property
    def peak_bytes(self) -> int:
        return round(self.memory.total)

    @property
    def peak_range_bytes(self) -> tuple[int, int]:
        return self.peak_bytes, round(RESERVE * self.peak_bytes)

    @property
    def stages_text(self) -> str:
        """The blocks in each stage, with long runs shortened, as in "5 in 7 stages, 3"."""
        words = []
        for blocks, run in groupby(self.stage_blocks):
            stages = len(list(run))
            words += [f"{blocks} in {stages} stages"] if stages > 3 else [str(blocks)] * stages
        return ", ".join(words)

    @property
    def limit(self) -> str:
        """A sentence that names the step's largest overhead beside compute."""
        shares = {name: seconds / self.step_s for name, seconds in vars(self.time).items()}
        worst = max(_OVERHEADS, key=lambda name: shares[name])
        text = f"compute takes {shares['compute']:.0%} of the step"
        if self.chosen.checkpointing != "none":
            text += " with its recomputation"
        if shares[worst] < 0.05:
            return f"It is bound by its arithmetic and memory traffic: {text}."
        return f"It loses {shares[worst]:.0%} of the step to {_OVERHEADS[worst]}, and {text}."

    def as_dict(self) -> dict[str, Any]:
        """Return every figure as plain data, under the name of its attribute."""
        return {
            "layout": self.layout,
            "stage_blocks": self.stage_blocks,
            "step_s": self.step_s,
            "step_range_s": self.step_range_s,
            "tokens_per_s": self.tokens_per_s,
            "samples_per_s": self.samples_per_s,
            "mfu": self.mfu,
            "peak": self.peak,
            "time": {name: float(seconds) for name, seconds in vars(self.time).items()},
            "peak_bytes": self.peak_bytes,
            "peak_range_bytes": self.peak_range_bytes,
            "memory": {name: round(size) for name, size in vars(self.memory).items()},
            "offloaded_bytes": round(self.offloaded_bytes),
            "fits": self.fits,
        }


def memory_verdict(peak_bytes: float, memory_bytes: float) -> str:
    """Return one of FITS. `tight` means that the tensors fit, but not with the full reserve."""
    if RESERVE * peak_bytes <= memory_bytes:
        return "yes"
    return "tight" if peak_bytes <= memory_bytes else "no"


class Forecasts(list[Forecast]):
    """The forecasts of several layouts, best first.

    `advice` says what limits the best one, or what would make it fit. `notes` list the caveats.
    """

    def __init__(
        self, forecasts: Iterable[Forecast], title: str, advice: str, notes: list[str]
    ) -> None:
        super().__init__(forecasts)
        self.title = title
        self.advice = advice
        self.notes = notes

    def __str__(self) -> str:
        lines = [f"A forecast, not a measurement: {self.title}."]
        for forecast in self[:MOST_SHOWN]:
            lines += ["", *_describe(forecast)]
        if len(self) > MOST_SHOWN:
            lines += ["", f"... and {len(self) - MOST_SHOWN:,} more layouts."]
        return "\n".join([*lines, "", self.advice, *self.notes])


def as_plain_data(by_model: Mapping[str, Forecasts], *, searched: bool) -> dict[str, Any]:
    """Return what `--json` prints. Of a search, that has only the best layouts."""
    models = []
    for model, forecasts in by_model.items():
        shown = forecasts[:MOST_SHOWN] if searched else forecasts
        models.append(
            {
                "model": model,
                "title": forecasts.title,
                "advice": forecasts.advice,
                "notes": forecasts.notes,
                "layout_count": len(forecasts),
                "forecasts": [forecast.as_dict() for forecast in shown],
            }
        )
    return {"models": models}


def side_by_side(by_model: Mapping[str, Forecasts]) -> Iterator[str]:
    """Return the lines of one table, with each model's first layout."""
    rows = []
    for model, forecasts in by_model.items():
        first = forecasts[0]
        row = [
            model,
            str(first.chosen),
            amount(first.step_s, "s", *first.step_range_s),
            amount(first.tokens_per_s, "tokens/s") if first.tokens_per_s else "",
            amount(first.mfu, "%"),
            amount(first.peak_bytes, "B"),
            first.fits,
        ]
        rows.append(row)
    return text_table(["Model", "Layout", "Step", "Tokens", "MFU", "Memory", "Fits"], rows, 2)


def _describe(forecast: Forecast) -> list[str]:
    """Return a forecast's lines: its layout, its speed, and the parts of its time and memory."""
    step_s = forecast.step_s
    speeds = [f"{amount(step_s, 's', *forecast.step_range_s)} per step"]
    tokens_per_s = forecast.tokens_per_s
    if tokens_per_s:
        speeds.append(amount(tokens_per_s, "tokens/s", *forecast.rate_range(tokens_per_s)))
    mfu = amount(forecast.mfu, "%", *forecast.rate_range(forecast.mfu))
    speeds.append(f"MFU {mfu} of the {forecast.peak} peak")

    times = [f"{name} {seconds / step_s:.0%}" for name, seconds in vars(forecast.time).items()]
    sizes = [f"{name} {amount(size, 'B')}" for name, size in vars(forecast.memory).items()]
    low, high = (amount(size, "B") for size in forecast.peak_range_bytes)
    lines = [
        str(forecast.chosen),
        f"  {'; '.join(speeds)}",
        f"  time: {', '.join(times)}",
        f"  memory: {low} to {high}, fits: {forecast.fits} ({', '.join(sizes)})",
    ]
    if forecast.offloaded_bytes:
        lines.append(f"  offloaded to the host: {amount(forecast.offloaded_bytes, 'B')}")
    if forecast.chosen.pp > 1:
        lines.append(f"  blocks in each stage: {forecast.stages_text}")
    return lines
