"""Fits the forecast's constants in fitted.py, and gives the errors of runs that are left out."""

import argparse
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
    m, n, k = table[["m", "n", "k"]].to_numpy(float).T
    sizes = np.stack([np.ones_like(m), m, n, k], axis=1)
    moved = operand_bytes * (m * k + n * k) + 2 * m * n
    memory_s = moved / machines.built_in(gpu, None, None).bytes_per_s

    is_cast = operand_bytes == 1  # the float8 times include a cast of the input, at its own rate

    def errors(logarithms: np.ndarray) -> np.ndarray:
        *rates, cast_rate = np.exp(logarithms)
        matmul = MatmulRate(*rates)
        seconds = (
            matmul.kernel_s(matmul.arithmetic_s(sizes), memory_s) + is_cast * m * k / cast_rate
        )
        return np.log(1e3 * seconds / table["time_ms"])

    found = least_squares(errors, np.log([3e14, 1e5, 50, 3e-6, 1e12]))
    print(f"# {gpu}, {8 * operand_bytes} bits: matmuls are off by {np.abs(found.fun).mean():.1%}")
    flops, idle_area, idle_depth, launch_s, _ = map(_short, np.exp(found.x))
    return MatmulRate(flops, idle_area, round(idle_depth, 1), launch_s)


def fit_link(table: pd.DataFrame, kind: str, ranks: int) -> Link:
    """Fit latency and bandwidth to messages of 1 MiB and more, as training sends."""
    rows = table[(table["op"] == kind) & (table["gpus"] == ranks) & (table["bytes"] >= 2**20)]
    bytes_on_a_link = bus_factor(kind, ranks) * rows["bytes"]
    seconds = rows["time_ms"] / 1e3
    slope, latency_s = np.polyfit(bytes_on_a_link, seconds, 1, w=1 / seconds)
    return Link(_short(latency_s), _short(1 / slope))


def fit_tables() -> None:
    matmuls, float8, links = {}, {}, {}
    for name, table in published.tables().groupby("gpu"):
        chip, gpu = str(name).removesuffix("_sxm"), CHIPS[str(name)]
        gemms, is_float8 = table["op"] == "gemm", table["dtype"] == "fp8"
        matmuls[chip] = fit_matmul_rate(table[gemms & ~is_float8], gpu, 2)
        if is_float8.any():
            float8[chip] = fit_matmul_rate(table[is_float8], gpu, 1)
        counts = sorted(map(int, table[~gemms]["gpus"].unique()))
        links[chip] = {
            ours: {ranks: fit_link(table, kind, ranks) for ranks in counts}
            for kind, ours in COLLECTIVES.items()
        }
    print(f"MATMUL_RATES = {matmuls}\nFLOAT8_RATES = {float8}\nLINKS = {links}", flush=True)


@cache
def _sizer(model: Any, software: str, precision: str) -> StepSizer:
    execution = Execution(is_fused=software == FUSED, float8=PRECISIONS[precision].float8)
    return StepSizer(published.traced_model(model).prime_batch_step, execution)


def measured_over_forecast(runs: list[Run], software: str, constants: Constants) -> np.ndarray:
    time_models = {}
    ratios = []
    for run in runs:
        key = (run.model, run.gpu)
        if key not in time_models:
            machine = machines.built_in(run.gpu, None, None).running(software, constants)
            sizer = _sizer(run.model, software, run.precision)
            time_models[key] = StepTimeModel(sizer, machine, PRECISIONS[run.precision])
        ratios.append(run.step_s / time_models[key].time(run.layout, run.micro_batches).total)
    return np.array(ratios)


def fit_constants(software: str, sets: list[list[Run]]) -> Constants:
    """Fit the constants, with the same weight for each set of runs, whatever its size."""
    least, guess, most = np.array([*BOUNDS[software].values()]).T
    chosen = [runs[:: -(-len(runs) // MOST_FITTED)] for runs in sets if runs]

    def constants(values: Any) -> Constants:
        return fitted.SOFTWARE[software]._replace(
            **dict(zip(BOUNDS[software], values, strict=True))
        )

    def errors(values: np.ndarray) -> np.ndarray:
        ratios = [measured_over_forecast(runs, software, constants(values)) for runs in chosen]
        prior = PRIOR_WEIGHTS[software] * (values - guess) / (most - least)
        return np.concatenate([*(np.log(own) / np.sqrt(len(own)) for own in ratios), prior])

    found = least_squares(errors, guess, bounds=(least, most), x_scale=most - least, ftol=1e-4)
    return constants(map(_short, found.x))


def fit_eager() -> None:
    sets, left_out = published.sets(), []
    constants = fit_constants(EAGER, list(sets.values()))
    print(f"EAGER: {constants}")
    for name, runs in sets.items():
        without = fit_constants(EAGER, [others for others in sets.values() if others is not runs])
        ratios = [measured_over_forecast(runs, EAGER, each) for each in (constants, without)]
        within, outside = map(_mean_error, ratios)
        print(f"# {name}: mean error {within:.1%}, and {outside:.1%} when left out of the fit")
        left_out.append(ratios[1])
    weights = np.concatenate([np.full(len(own), 1 / len(own)) for own in left_out])
    ends = np.quantile(
        np.concatenate(left_out), [0.05, 0.95], weights=weights, method="inverted_cdf"
    )
    print(f"EAGER: ({ends[0]:.2f}, {ends[1]:.2f})")


def fit_fused() -> None:
    """The constants are for today's software, so Qwen3's layouts have their last run of 2026."""
    runs = published.bridge()
    qwen = [run for run in reversed(runs) if run.model == QWEN]
    newest = [*{(run.gpu, run.layout): run for run in qwen if run.release >= "26"}.values()]
    llamas = {
        name: [r for r in runs if r.model == name] for name in published.MODELS if name != QWEN
    }
    print(f"FUSED: {fit_constants(FUSED, [*llamas.values(), newest])}")
    dense, sparse, newest_errors = [], [], []
    for name, own in llamas.items():
        constants = fit_constants(FUSED, [*(r for r in llamas.values() if r is not own), newest])
        dense += [*(ratios := measured_over_forecast(own, FUSED, constants))]
        print(f"# {name}, left out: mean error {_mean_error(ratios):.1%}")
    for gpu in dict.fromkeys(run.gpu for run in qwen):
        constants = fit_constants(FUSED, [*llamas.values(), [r for r in newest if r.gpu != gpu]])
        own = [run for run in reversed(qwen) if run.gpu == gpu]
        sparse += [*(ratios := measured_over_forecast(own, FUSED, constants))]
        newest_errors.append(ratios[0])
        print(f"# Qwen3 on {gpu}, left out: its newest run is off by {1 / ratios[0] - 1:+.1%}")
    print(
        f"# Mean: Llama {_mean_error(dense):.1%}, Qwen3's newest {_mean_error(newest_errors):.1%}"
    )
    for kind, found in ((FUSED, dense), (fitted.EXPERTS, sparse)):
        low, high = fitted.TIME_RANGES[kind]
        inside = sum(low <= ratio <= high for ratio in found)
        print(
            f"# {kind}: measured over forecast is {np.round(sorted(found), 2)}, of which {inside}"
            f" of {len(found)} lie within {low} to {high}"
        )


def _mean_error(measured_over_forecast: Any) -> float:
    return float(np.abs(1 / np.array(measured_over_forecast) - 1).mean())


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def main() -> None:
    parts = {"tables": fit_tables, EAGER: fit_eager, FUSED: fit_fused}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
