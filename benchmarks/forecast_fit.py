"""Fits the forecast's constants in fitted.py, and gives the errors of runs that are left out."""

import argparse
import math
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks import published
from benchmarks.published import QWEN, Run
from torchrig.core.bus_bandwidth import bus_factor
from torchrig.features.forecast import fitted, machines
from torchrig.features.forecast.fitted import EAGER, FUSED, Constants, Link, MatmulRate
from torchrig.features.forecast.memory import MemoryModel
from torchrig.features.forecast.precisions import PRECISIONS
from torchrig.features.forecast.sizing import Execution, StepSizer
from torchrig.features.forecast.step_time import StepTimeModel

# (least, a prior guess, most). A constant that no run constrains stays at its guess, and one that
# is not listed keeps its value in fitted.py.
BOUNDS: dict[str, dict[str, tuple[float, float, float]]] = {
    EAGER: {
        "sustained_share_a100": (0.7, 0.95, 1.0),
        "sustained_share_h100": (0.7, 0.85, 1.0),
        "elementwise_share": (0.25, 0.5, 0.8),
        "attention_share_a100": (0.2, 0.45, 0.75),
        "attention_share_h100": (0.15, 0.3, 0.75),
        "host_operator_us": (5, 25, 50),
        "host_collective_us": (20, 100, 500),
        "overlap_cost": (0, 0.2, 0.6),
    },
    FUSED: {
        "sustained_share_h100": (0.7, 0.9, 1.0),
        "sustained_share_blackwell": (0.7, 0.9, 1.0),
        "elementwise_share": (0.25, 0.7, 0.8),
        "attention_share_h100": (0.3, 0.55, 0.75),
        "attention_share_blackwell": (0.3, 0.55, 0.75),
        "host_routing_us": (100, 1000, 3000),
        "overlap_cost": (0.05, 0.2, 0.6),  # NCCL's kernels take some of the GPU's multiprocessors
        "exposed_share": (0.1, 0.5, 1),
    },
}
# A constant at the far end of its range costs as much as this error. The fused runs have only a
# dozen different layouts, so their guesses weigh more.
PRIOR_WEIGHTS = {EAGER: 0.01, FUSED: 0.05}
MOST_FITTED = 240  # runs of one set, evenly spaced
CHIPS = {"a100_sxm": "a100-80gb", "h100_sxm": "h100-80gb", "b200_sxm": "b200", "gb200": "gb200"}
COLLECTIVES = {"all_reduce": "all_reduce", "all_gather": "all_gather", "alltoall": "all_to_all"}


def fit_matmul_rate(table: pd.DataFrame, gpu: str, operand_bytes: int) -> MatmulRate:
    """Fit a chip's matmul rate by least squares, on logarithms so that no term is negative."""
    m, n, k = table[["m", "n", "k"]].to_numpy(float).T
    sizes = np.stack([np.ones_like(m), m, n, k], axis=1)
    moved_bytes = operand_bytes * (m * k + n * k) + 2 * m * n  # the result is in bfloat16
    memory_s = moved_bytes / machines.built_in(gpu, None, None).bytes_per_s
    # The float8 times include a cast of the input, at its own rate.
    cast_elements = m * k if operand_bytes == 1 else 0

    def log_errors(logarithms: np.ndarray) -> np.ndarray:
        *fields, cast_rate = np.exp(logarithms)
        rate = MatmulRate(*fields)
        seconds = rate.kernel_s(rate.arithmetic_s(sizes), memory_s) + cast_elements / cast_rate
        return np.log(1e3 * seconds / table["time_ms"])

    fit = least_squares(log_errors, np.log([3e14, 1e5, 50, 3e-6, 1e12]))
    print(f"# {gpu}, {8 * operand_bytes} bits: matmuls are off by {np.abs(fit.fun).mean():.1%}")
    flops, idle_area, idle_depth, launch_s, _ = map(_three_digits, np.exp(fit.x))
    return MatmulRate(flops, idle_area, round(idle_depth, 1), launch_s)


def fit_link(table: pd.DataFrame, kind: str, ranks: int) -> Link:
    """Fit latency and bandwidth to messages of 1 MiB and more, as training sends."""
    rows = table[(table["op"] == kind) & (table["gpus"] == ranks) & (table["bytes"] >= 2**20)]
    bytes_on_a_link = bus_factor(kind, ranks) * rows["bytes"]
    seconds = rows["time_ms"] / 1e3
    slope, latency_s = np.polyfit(bytes_on_a_link, seconds, 1, w=1 / seconds)
    return Link(_three_digits(latency_s), _three_digits(1 / slope))


def fit_tables() -> None:
    matmuls = {}
    float8 = {}
    links = {}
    for name, table in published.tables().groupby("gpu"):
        chip = str(name).removesuffix("_sxm")
        gpu = CHIPS[str(name)]
        is_matmul = table["op"] == "gemm"
        is_float8 = table["dtype"] == "fp8"
        matmuls[chip] = fit_matmul_rate(table[is_matmul & ~is_float8], gpu, operand_bytes=2)
        if is_float8.any():
            float8[chip] = fit_matmul_rate(table[is_float8], gpu, operand_bytes=1)

        rank_counts = sorted(map(int, table[~is_matmul]["gpus"].unique()))
        links[chip] = {
            our_name: {ranks: fit_link(table, table_name, ranks) for ranks in rank_counts}
            for table_name, our_name in COLLECTIVES.items()
        }
    print(f"MATMUL_RATES = {matmuls}\nFLOAT8_RATES = {float8}\nLINKS = {links}", flush=True)


@cache
def _sizer(model: Any, software: str, precision: str) -> StepSizer:
    execution = Execution(is_fused=software == FUSED, float8=PRECISIONS[precision].float8)
    return StepSizer(published.traced_model(model).prime_batch_step, execution)


@cache
def _offloaded_bytes(run: Run, software: str) -> float:
    if not run.layout.offload:
        return 0.0
    sizer = _sizer(run.model, software, run.precision)
    memory_model = MemoryModel(sizer, PRECISIONS[run.precision], fused_optimizer=True)
    stage_blocks = sizer.step.equal_stages(run.layout.stages)
    return memory_model.offload(run.layout, run.micro_batches, stage_blocks).micro_batch_bytes


def measured_over_forecast(runs: list[Run], software: str, constants: Constants) -> np.ndarray:
    time_models = {}
    ratios = []
    for run in runs:
        key = (run.model, run.gpu)
        if key not in time_models:
            machine = machines.built_in(run.gpu, None, None).running(software, constants)
            sizer = _sizer(run.model, software, run.precision)
            time_models[key] = StepTimeModel(sizer, machine, PRECISIONS[run.precision])
        time = time_models[key].time(
            run.layout, run.micro_batches, offloaded_bytes=_offloaded_bytes(run, software)
        )
        ratios.append(run.step_s / time.total)
    return np.array(ratios)


def fit_constants(software: str, sets: list[list[Run]]) -> Constants:
    """Fit the constants, with the same weight for each set of runs, whatever its size."""
    least, guess, most = np.array([*BOUNDS[software].values()]).T
    fitted_sets = [runs[:: math.ceil(len(runs) / MOST_FITTED)] for runs in sets if runs]

    def to_constants(values: Any) -> Constants:
        by_name = dict(zip(BOUNDS[software], values, strict=True))
        return fitted.SOFTWARE[software]._replace(**by_name)

    def residuals(values: np.ndarray) -> np.ndarray:
        errors = []
        for runs in fitted_sets:
            ratios = measured_over_forecast(runs, software, to_constants(values))
            errors.append(np.log(ratios) / np.sqrt(len(runs)))
        prior = PRIOR_WEIGHTS[software] * (values - guess) / (most - least)
        return np.concatenate([*errors, prior])

    fit = least_squares(residuals, guess, bounds=(least, most), x_scale=most - least, ftol=1e-4)
    return to_constants(map(_three_digits, fit.x))


def fit_eager() -> None:
    """Print the eager constants, and a range from leaving each source's runs out of the fit."""
    sets = published.sets()
    constants = fit_constants(EAGER, list(sets.values()))
    print(f"EAGER: {constants}")

    left_out_ratios = []
    for name, runs in sets.items():
        other_sets = [other for other in sets.values() if other is not runs]
        ratios = measured_over_forecast(runs, EAGER, fit_constants(EAGER, other_sets))
        left_out_ratios.append(ratios)
        fitted_error = _mean_error(measured_over_forecast(runs, EAGER, constants))
        print(
            f"# {name}: mean error {fitted_error:.1%}, and {_mean_error(ratios):.1%} when left out"
            " of the fit"
        )

    weights = np.concatenate([np.full(len(ratios), 1 / len(ratios)) for ratios in left_out_ratios])
    low, high = np.quantile(
        np.concatenate(left_out_ratios), [0.05, 0.95], weights=weights, method="inverted_cdf"
    )
    print(f"EAGER: ({low:.2f}, {high:.2f})")


def fit_fused() -> None:
    """Print the fused constants, and the errors with each Llama, or each GPU's Qwen3, left out.

    The constants are for today's software, so each of Qwen3's layouts has its last run of 2026.
    """
    runs = published.bridge()
    llama_runs = {
        name: [run for run in runs if run.model == name]
        for name in published.MODELS
        if name != QWEN
    }
    qwen_runs = [run for run in runs if run.model == QWEN]
    newest_by_layout = {}
    for run in reversed(qwen_runs):
        if run.release >= "26":
            newest_by_layout[run.gpu, run.layout] = run
    newest_qwen = list(newest_by_layout.values())
    print(f"FUSED: {fit_constants(FUSED, [*llama_runs.values(), newest_qwen])}")

    llama_ratios: list[float] = []
    for name, left_out in llama_runs.items():
        other_llamas = [others for others in llama_runs.values() if others is not left_out]
        constants = fit_constants(FUSED, [*other_llamas, newest_qwen])
        ratios = measured_over_forecast(left_out, FUSED, constants)
        llama_ratios.extend(ratios)
        print(f"# {name}, left out: mean error {_mean_error(ratios):.1%}")

    qwen_ratios: list[float] = []
    newest_ratios = []
    for gpu in dict.fromkeys(run.gpu for run in reversed(qwen_runs)):
        on_other_gpus = [run for run in newest_qwen if run.gpu != gpu]
        constants = fit_constants(FUSED, [*llama_runs.values(), on_other_gpus])
        left_out = [run for run in qwen_runs if run.gpu == gpu]
        ratios = measured_over_forecast(left_out, FUSED, constants)
        qwen_ratios.extend(ratios)
        newest_ratios.append(ratios[0])
        print(f"# Qwen3 on {gpu}, left out: its newest run is off by {1 / ratios[0] - 1:+.1%}")

    print(
        f"# Mean: Llama {_mean_error(llama_ratios):.1%},"
        f" Qwen3's newest {_mean_error(newest_ratios):.1%}"
    )
    _report_coverage(FUSED, llama_ratios)
    _report_coverage(fitted.EXPERTS, qwen_ratios)


def _report_coverage(kind: str, ratios: list[float]) -> None:
    low, high = fitted.TIME_RANGES[kind]
    inside = sum(low <= ratio <= high for ratio in ratios)
    print(
        f"# {kind}: measured over forecast is {np.round(sorted(ratios), 2)}, of which {inside}"
        f" of {len(ratios)} lie within {low} to {high}"
    )


def _mean_error(measured_over_forecast: Any) -> float:
    return float(np.abs(1 / np.array(measured_over_forecast) - 1).mean())


def _three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def main() -> None:
    parts = {"tables": fit_tables, EAGER: fit_eager, FUSED: fit_fused}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
