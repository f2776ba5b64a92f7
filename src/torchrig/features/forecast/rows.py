"""Records a forecast's rows, under metrics that cannot be mistaken for measurements."""

from typing import Any

from torchrig.core.metrics import Metric
from torchrig.core.record import FORECAST, Row, set_warning
from torchrig.features.forecast.answers import MOST_SHOWN, Forecast, Forecasts
from torchrig.worker.context import Context

MOST_LISTED = 400  # layouts in the table that the plot of speed against memory is drawn from
TIME = Metric("forecast_time", "s", "lower")
THROUGHPUT = Metric("forecast_throughput", "samples/s", "higher")
TOKENS_PER_S = Metric("forecast_tokens_per_s", "tokens/s", "higher")
MFU = Metric("forecast_mfu", "%", "higher")
PEAK_MEMORY = Metric("forecast_peak_memory", "B", "lower")
BEST_THROUGHPUT = Metric("forecast_best_throughput", "samples/s", "higher")


def record_layouts(ctx: Context, found: Forecasts, model: str, *, searched: bool) -> None:
    """Record the layouts. The label `choice` counts from 1, best first or in the order given."""
    for choice, each in enumerate(found[:MOST_SHOWN] if searched else found, start=1):
        labels = {"model": model, "choice": choice, "layout": str(each.chosen)}
        _record(ctx, TIME, each.step_s, each.step_range_s, labels)
        rates = {THROUGHPUT: each.samples / each.step_s, TOKENS_PER_S: each.tokens_per_s}
        for metric, rate in (rates | {MFU: each.mfu}).items():
            if rate is not None:
                row = _record(ctx, metric, rate, each.rate_range(rate), labels)
                if metric is MFU:
                    row["peak"] = each.peak
        _record(ctx, PEAK_MEMORY, each.peak_bytes, each.peak_range_bytes, labels)
        parts = {f"{name}_s": float(seconds) for name, seconds in vars(each.time).items()}
        parts |= {f"{name}_bytes": round(size) for name, size in vars(each.memory).items()}
        if each.offloaded_bytes:
            parts["offloaded_bytes"] = round(each.offloaded_bytes)
        ctx.table("Forecast parts", [labels | {"fits": each.fits} | parts])
    spaced = found[:MOST_SHOWN] + found[MOST_SHOWN :: 1 + len(found) // MOST_LISTED]
    lines = [
        {
            "model": model,
            "fits": e.fits,
            "step_s": e.step_s,
            "peak_bytes": e.peak_bytes,
            "mfu": e.mfu,
        }
        for e in spaced
    ]
    ctx.table("Forecast layouts", lines)
    ctx.table("Forecast advice", [{"model": model, "title": found.title, "advice": found.advice}])
    if all(each.fits != "yes" for each in found):
        ctx.finding(f"{model}, by forecast: {found.advice}", alarm=True)
    for note in found.notes:
        ctx.finding(f"{model}: {note}")


def record_scaling(ctx: Context, best: dict[int, Forecast], model: str) -> None:
    for gpus, each in best.items():
        rate, labels = each.samples / each.step_s, {"model": model, "gpus": gpus}
        _record(ctx, BEST_THROUGHPUT, rate, each.rate_range(rate), labels)
        ctx.table(
            "Forecast of the best layout at each size", [labels | {"layout": str(each.chosen)}]
        )


def _record(
    ctx: Context, metric: Metric, value: float, ends: tuple[float, float], labels: dict[str, Any]
) -> Row:
    row = ctx.record(metric, value, **labels)
    row.update({"low": ends[0], "high": ends[1], "interval": FORECAST})
    set_warning(row, f"{FORECAST}: this was not measured")
    return row
