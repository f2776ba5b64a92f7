"""The forecast against published runs, beside one constant MFU and a rule of thumb."""

from collections import defaultdict
from functools import cache
from statistics import fmean, median
from typing import Any

from benchmarks import published
from benchmarks.published import Run
from torchrig.features.forecast import machines
from torchrig.features.forecast.answers import Forecast
from torchrig.features.forecast.fitted import EAGER, FUSED
from torchrig.features.forecast.forecaster import Forecaster


@cache
def forecaster(model: Any, gpu: str, precision: str, batch: int) -> Forecaster:
    machine = machines.built_in(gpu, None, None).running(FUSED if precision == "float8" else EAGER)
    return Forecaster(published.traced_model(model), machine, precision, batch)


def report_errors(name: str, forecasts: dict[Run, Forecast], usual_mfu: float) -> None:
    errors = []
    constant_mfu_errors = []
    is_in_range = []
    for run, forecast in forecasts.items():
        errors.append(abs(forecast.step_s / run.step_s - 1))
        constant_mfu_errors.append(abs(forecast.ideal_s / usual_mfu / run.step_s - 1))
        low, high = forecast.step_range_s
        is_in_range.append(low <= run.step_s <= high)

    fits = [forecast.fits for forecast in forecasts.values()]
    print(
        f"{name}, {len(forecasts)} runs: mean error {fmean(errors):.1%}"
        f" (a constant MFU: {fmean(constant_mfu_errors):.1%});"
        f" {fmean(is_in_range):.0%} within the range;"
        f" {fits.count('no')} said not to fit, {fits.count('tight')} tight"
    )


def report_ranking(forecasts: dict[Run, Forecast]) -> None:
    """Print the real speed of each rule's first choice, over that of the best run in its group.

    A group is one model, number of GPUs and batch.
    """
    groups = defaultdict(list)
    for run in forecasts:
        groups[run.model, run.gpus, run.batch].append(run)

    def by_forecast(run: Run) -> tuple[float, float]:
        return forecasts[run].fits != "yes", forecasts[run].step_s

    def by_rule_of_thumb(run: Run) -> tuple[float, float]:
        return run.layout.tp * run.layout.pp, -run.layout.micro_batch

    rules = {
        "the forecast": by_forecast,
        "least tp x pp, then the largest micro-batch": by_rule_of_thumb,
    }
    for name, sort_key in rules.items():
        speed_ratios = []
        for runs in groups.values():
            if len(runs) > 1:
                first_choice = min(runs, key=sort_key)
                speed_ratios.append(min(run.step_s for run in runs) / first_choice.step_s)
        print(
            f"First choice of {name}, over the best of {len(speed_ratios)} groups:"
            f" {fmean(speed_ratios):.3f} in the mean, {min(speed_ratios):.3f} at worst"
        )


def forecast_run(run: Run) -> Forecast:
    return forecaster(run.model, run.gpu, run.precision, run.batch).forecast_layout(run.layout)


def main() -> None:
    sets = published.sets()
    bridge = published.bridge()
    sets["Megatron Bridge, Llama"] = [run for run in bridge if run.model != published.QWEN]
    sets["Megatron Bridge, Qwen3"] = [run for run in bridge if run.model == published.QWEN]
    by_set = {name: {run: forecast_run(run) for run in runs} for name, runs in sets.items()}

    foundry = by_set["llm-foundry"]
    usual_mfu = median(forecast.ideal_s / run.step_s for run, forecast in foundry.items())
    print(f"The constant MFU is llm-foundry's median, {usual_mfu:.1%}.")
    for name, forecasts in by_set.items():
        report_errors(name, forecasts, usual_mfu)
    report_ranking(by_set["vTrain"])


if __name__ == "__main__":
    main()
