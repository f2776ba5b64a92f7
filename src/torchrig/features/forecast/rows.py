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


def record_layouts(ctx: Context, forecasts: Forecasts, model: str, *, searched: bool) -> None:
    """Record the layouts. The label `choice` counts from 1, best first or in the order given."""
    recorded = forecasts[:MOST_SHOWN] if searched else forecasts
    # A column gets a unit only if every line has a number in it.
    any_offloads = any(forecast.offloaded_bytes for forecast in recorded)
    for choice, forecast in enumerate(recorded, start=1):
        labels = {"model": model, "choice": choice, "layout": str(forecast.chosen)}
        _record_layout(ctx, forecast, labels, with_offload=any_offloads)

    # The plot gets the best layouts, and evenly spaced ones of the rest.
    spacing = 1 + len(forecasts) // MOST_LISTED
    plotted = forecasts[:MOST_SHOWN] + forecasts[MOST_SHOWN::spacing]
    lines = [
        {
            "model": model,
            "fits": forecast.fits,
            "step_s": forecast.step_s,
            "peak_bytes": forecast.peak_bytes,
            "mfu": forecast.mfu,
        }
        for forecast in plotted
    ]
    ctx.table("Forecast layouts", lines)

    advice = forecasts.advice
    ctx.table("Forecast advice", [{"model": model, "title": forecasts.title, "advice": advice}])
    if all(forecast.fits != "yes" for forecast in forecasts):
        ctx.finding(f"{model}, by forecast: {advice}", alarm=True)
    for note in forecasts.notes:
        ctx.finding(f"{model}: {note}")


def record_scaling(ctx: Context, best_by_gpus: dict[int, Forecast], model: str) -> None:
    for gpus, forecast in best_by_gpus.items():
        labels = {"model": model, "gpus": gpus}
        _record_rate(ctx, BEST_THROUGHPUT, forecast.samples_per_s, forecast, labels)
        line = labels | {"layout": str(forecast.chosen)}
        ctx.table("Forecast of the best layout at each size", [line])


def _record_layout(
    ctx: Context, forecast: Forecast, labels: dict[str, Any], *, with_offload: bool
) -> None:
    _record_with_range(ctx, TIME, forecast.step_s, forecast.step_range_s, labels)
    _record_rate(ctx, THROUGHPUT, forecast.samples_per_s, forecast, labels)
    if forecast.tokens_per_s is not None:
        _record_rate(ctx, TOKENS_PER_S, forecast.tokens_per_s, forecast, labels)
    mfu_row = _record_rate(ctx, MFU, forecast.mfu, forecast, labels)
    mfu_row["peak"] = forecast.peak
    _record_with_range(ctx, PEAK_MEMORY, forecast.peak_bytes, forecast.peak_range_bytes, labels)

    line = labels | {"fits": forecast.fits}
    for name, seconds in vars(forecast.time).items():
        line[f"{name}_s"] = float(seconds)
    for name, size in vars(forecast.memory).items():
        line[f"{name}_bytes"] = round(size)
    if forecast.chosen.pp > 1:
        line["stage_blocks"] = forecast.stages_text
    if with_offload:
        line["offloaded_bytes"] = round(forecast.offloaded_bytes)
    ctx.table("Forecast parts", [line])


def _record_rate(
    ctx: Context, metric: Metric, rate: float, forecast: Forecast, labels: dict[str, Any]
) -> Row:
    return _record_with_range(ctx, metric, rate, forecast.rate_range(rate), labels)


def _record_with_range(
    ctx: Context, metric: Metric, value: float, ends: tuple[float, float], labels: dict[str, Any]
) -> Row:
    """Record a row whose interval is a forecast's range, and mark it as not measured."""
    low, high = ends
    row = ctx.record(metric, value, **labels)
    row.update({"low": low, "high": high, "interval": FORECAST})
    set_warning(row, f"{FORECAST}: this was not measured")
    return row
