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


def report_errors(name: str, found: dict[Run, Forecast], usual_mfu: float) -> None:
    error = fmean(abs(each.step_s / run.step_s - 1) for run, each in found.items())
    constant = fmean(abs(each.ideal_s / usual_mfu / run.step_s - 1) for run, each in found.items())
    ranges = [(run.step_s, *each.step_range_s) for run, each in found.items()]
    fits = [each.fits for each in found.values()]
    print(
        f"{name}, {len(found)} runs: mean error {error:.1%} (a constant MFU: {constant:.1%});"
        f" {fmean(low <= real <= high for real, low, high in ranges):.0%} within the range;"
        f" {fits.count('no')} said not to fit, {fits.count('tight')} tight"
    )


def report_ranking(found: dict[Run, Forecast]) -> None:
    """A group is one model, number of GPUs and batch."""
    groups = defaultdict(list)
    for run in found:
        groups[run.model, run.gpus, run.batch].append(run)
    rules: dict[str, Any] = {
        "the forecast": lambda run: (found[run].fits != "yes", found[run].step_s),
        "least tp x pp, then the largest micro-batch": lambda run: (
            run.layout.tp * run.layout.pp,
            -run.layout.micro_batch,
        ),
    }
    for name, rank in rules.items():
        shares = [
            min(run.step_s for run in runs) / min(runs, key=rank).step_s
            for runs in groups.values()
            if len(runs) > 1
        ]
        print(
            f"First choice of {name}, over the best of {len(shares)} groups:"
            f" {fmean(shares):.3f} in the mean, {min(shares):.3f} at worst"
        )


def main() -> None:
    sets, bridge = published.sets(), published.bridge()
    sets["Megatron Bridge, Llama"] = [run for run in bridge if run.model != published.QWEN]
    sets["Megatron Bridge, Qwen3"] = [run for run in bridge if run.model == published.QWEN]
    found = {
        name: {
            r: forecaster(r.model, r.gpu, r.precision, r.batch).forecast_layout(r.layout)
            for r in runs
        }
        for name, runs in sets.items()
    }
    usual_mfu = median(each.ideal_s / run.step_s for run, each in found["llm-foundry"].items())
    print(f"The constant MFU is llm-foundry's median, {usual_mfu:.1%}.")
    for name, own in found.items():
        report_errors(name, own, usual_mfu)
    report_ranking(found["vTrain"])


if __name__ == "__main__":
    main()
