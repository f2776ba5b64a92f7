"""Splits an entry that compares arms over seeds into one run for each arm and seed.

An arm is one of the things compared: a model, a variant or optimizer, a strategy, or a command. The
first arm is the baseline.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves import metric_names
from torchrig.params import ONE_DEVICE, PLAIN, optimizer_text, split_optimizer

_VERDICT_KEYS = ("seeds", "margin", "target", "metric", "better")  # no run depends on these
# The parameters that have no effect when the arms are commands, since a script sets them itself.
NOT_FOR_COMMANDS = (
    *("model", "model_args", "optimizer", "weights", "batch", "input_shape", "autocast"),
    *("schedule", "warmup", "clip", "accumulate", "eval_batches"),
)


@dataclass(frozen=True)
class ArmRun:
    """One arm with one seed, which becomes a job."""

    params: dict[str, Any]
    # The record's field `arm`: its `label`, `name` and `seed`, and the verdict's settings.
    arm: dict[str, Any]

    @property
    def labels(self) -> dict[str, Any]:
        return {self.arm["label"]: self.arm["name"], "seed": self.arm["seed"]}


def runs_of(
    params: dict[str, Any], defaults: dict[str, Any], first_seed: int, prefix: str
) -> Iterator[ArmRun]:
    """Yield the entry's runs. `params` are its checked parameters, and `prefix` its config key."""
    params = {key: value for key, value in params.items() if value is not None}
    label, arms = _find_arms(params, defaults, prefix)
    seeds = (defaults | params)["seeds"]
    if isinstance(seeds, int):
        seeds = range(first_seed, first_seed + seeds)

    shared_params = {key: value for key, value in params.items() if key not in _VERDICT_KEYS}
    if "optimizer" in shared_params:  # each further optimizer is an arm
        shared_params["optimizer"] = shared_params["optimizer"][:1]
    verdict_settings = {
        "baseline": next(iter(arms)),
        "margin": params.get("margin"),
        "target": params.get("target"),
        **_metric_settings(params, prefix),
    }
    if "metric" in params:
        # A script's own metric is that of its whole run, so no preset may limit the steps.
        shared_params.setdefault("steps", None)

    for name, arm_params in arms.items():
        for seed in seeds:
            yield ArmRun(
                params=shared_params | arm_params | {"seeds": [seed]},
                arm={"label": label, "name": name, "seed": seed} | verdict_settings,
            )


def _metric_settings(params: dict[str, Any], prefix: str) -> dict[str, str]:
    """Return the script's own metric and its direction, if the entry names one."""
    if "metric" not in params:
        if "better" in params:
            raise RigError(f"Config: {prefix}.better says which way a `metric` is better. Add one.")
        return {}
    metric = params["metric"]
    if "commands" not in params:
        raise RigError(f"Config: {prefix}.metric is a number that `commands` log. Remove it.")
    better = params.get("better") or metric_names.direction(metric)
    if not better:
        raise RigError(
            f"Config: {prefix}: the name {metric!r} does not say what is better. Add"
            " `better: lower` or `better: higher`."
        )
    return {"metric": metric, "better": better}


def _find_arms(
    params: dict[str, Any], defaults: dict[str, Any], prefix: str
) -> tuple[str, dict[str, dict[str, Any]]]:
    """Return the label that tells the arms apart, and each arm's parameters by the arm's name."""
    models = (defaults | params)["model"]
    further_optimizers = params.get("optimizer", [])[1:]
    has_variants = "variants" in params or bool(further_optimizers)
    is_present = {
        "several models": len(models) > 1,
        "variants or several optimizers": has_variants,
        "strategies": "strategies" in params,
        "commands": "commands" in params,
    }
    kinds = [kind for kind in is_present if is_present[kind]]
    if len(kinds) > 1:
        raise RigError(
            f"Config: {prefix} has {kinds[0]} and also {kinds[1]}. Its arms may differ in only one "
            "of those, so use two entries or a `sweep`."
        )

    if "commands" in params:
        for key in params:
            if key in NOT_FOR_COMMANDS:
                raise RigError(f"Config: {prefix}.{key} has no effect on `commands`. Remove it.")
        commands = params["commands"]
        return "command", {name: {"commands": {name: commands[name]}} for name in commands}
    if "strategies" in params:
        strategies = _include_baseline(ONE_DEVICE, params["strategies"])
        return "strategy", {name: {"strategies": [name]} for name in strategies}
    if "model" in params and not has_variants:
        return "model", {name: {"model": [name]} for name in models}

    # Otherwise the arms are variants of the step, and each further optimizer counts as one too.
    default_variants = [] if further_optimizers else ["autocast"]
    variants = _include_baseline(PLAIN, params.get("variants", default_variants))
    arms: dict[str, dict[str, Any]] = {name: {"variants": [name]} for name in variants}
    for optimizer in further_optimizers:
        name = optimizer_text(*split_optimizer(optimizer))
        arms[name] = {"variants": [PLAIN], "optimizer": [optimizer]}
    return "variant", arms


def _include_baseline(baseline: str, names: list[str]) -> list[str]:
    return names if baseline in names else [baseline, *names]
