"""Notes on what a forecast had to guess, each with the share of the compute that it affects."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from torchrig.core.errors import listed
from torchrig.features.forecast.fake_trace import TracedOperator
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.step import TracedStep
from torchrig.features.forecast.traced_model import TracedModel

_ENOUGH_SPLIT = 0.8  # of the weights, for tensor parallelism to need no note
_NOTICEABLE_SHARE = 0.01
_MOST_NAMED = 5


def list_caveats(
    traced: TracedModel, step: TracedStep, shares: np.ndarray, machine: Machine, imbalance: float
) -> Iterator[str]:
    """Yield the notes. `shares` has each operator's share of the device's time."""
    yield from _operators_without_rules(step, shares)
    yield from _data_dependent_modules(step, shares)
    if step.unreached_share > _NOTICEABLE_SHARE:
        yield (
            f"The traced step never reached {step.unreached_share:.0%} of the trained weights."
            " Their state is counted, but not the time or activations of a step that uses them."
        )

    convolutions = _total_share(step, shares, lambda operator: "convolution" in operator.name)
    if convolutions:
        yield f"Convolutions are {convolutions:.1%} of the compute. Their rule is untested on GPUs."
    if machine.is_gpu:
        yield from _differences_from_a_gpu(traced, step)

    reason = traced.why_no_tp(2)  # the fewest ranks that split anything
    if reason:
        yield f"It has no tensor parallelism: {reason}."
    elif step.split_share < _ENOUGH_SPLIT:
        yield f"Its plan lets tensor parallelism split only {step.split_share:.0%} of the weights."
    if traced.experts:
        yield (
            "The router is assumed to give the fullest expert-parallel rank"
            f" {imbalance:g} times the mean number of tokens. Set that with"
            " `imbalance`; `expert_parallel` measures it."
        )
    if machine.warning:
        yield f"The machine's records are marked: {machine.warning}."


def _operators_without_rules(step: TracedStep, shares: np.ndarray) -> Iterator[str]:
    share_by_name: dict[str, float] = defaultdict(float)
    for operator, share in zip(step.trace.operators, shares, strict=True):
        if not operator.has_rule:
            share_by_name[operator.name] += share

    largest_first = sorted(share_by_name.items(), key=lambda item: item[1], reverse=True)
    for name, share in largest_first[:_MOST_NAMED]:
        yield (
            f"{name} has no cost rule, and is costed by its bytes alone: {share:.1%} of the"
            " compute, which may really be far more. MFU leaves its FLOPs out."
        )


def _data_dependent_modules(step: TracedStep, shares: np.ndarray) -> Iterator[str]:
    guessing = step.trace.guessing  # by module, the first operator that got made-up values
    if not guessing:
        return
    prefixes = tuple(f"{module}." if module else "" for module in guessing)
    share = _total_share(step, shares, lambda operator: f"{operator.module}.".startswith(prefixes))
    places = [f"{module or 'the model itself'} ({func})" for module, func in guessing.items()]
    yield (
        f"Control flow or shapes depend on data in {listed(places, _MOST_NAMED)},"
        f" with {share:.1%} of the compute. It was traced on random values."
    )


def _differences_from_a_gpu(traced: TracedModel, step: TracedStep) -> Iterator[str]:
    if any(isinstance(module, nn.RNNBase) for module in traced.work.module.modules()):
        yield "Recurrent layers are traced as a CPU runs them. cuDNN's times will be far off."
    unfused = [op.module for op in step.trace.operators if op.name == "safe_softmax"]
    if unfused:
        yield (
            f"Attention in {unfused[0] or 'the model itself'} is traced unfused. A GPU may fuse it,"
            " and then needs far less memory and time."
        )


def _total_share(
    step: TracedStep, shares: np.ndarray, is_counted: Callable[[TracedOperator], bool]
) -> float:
    mask = np.array([is_counted(operator) for operator in step.trace.operators])
    return float(shares[mask].sum())
