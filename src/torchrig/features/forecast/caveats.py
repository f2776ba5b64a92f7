"""Notes on what a forecast had to guess, each with the share of the compute that it affects."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from torch import nn

from torchrig.core.errors import listed
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.step import TracedStep
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.features.forecast.tracing import TracedOperator

_MOSTLY = 0.8
_NOTICEABLE = 0.01
_MOST_NAMED = 5


def caveats(
    traced: TracedModel, step: TracedStep, shares: np.ndarray, machine: Machine
) -> Iterator[str]:
    """Yield the notes. `shares` has each operator's share of the device's time."""

    def share_of(wanted: Callable[[TracedOperator], bool]) -> float:
        return float(shares[np.array([wanted(o) for o in step.trace.operators])].sum())

    yield from _without_rules(step, shares)
    if guessing := step.trace.guessing:
        inside = tuple(f"{name}." if name else "" for name in guessing)
        share = share_of(lambda operator: f"{operator.module}.".startswith(inside))
        places = [f"{name or 'the model itself'} ({how})" for name, how in guessing.items()]
        yield (
            f"Control flow or shapes depend on data in {listed(places, _MOST_NAMED)},"
            f" with {share:.1%} of the compute. It was traced on random values."
        )
    if step.unreached_share > _NOTICEABLE:
        yield (
            f"The traced step never reached {step.unreached_share:.0%} of the trained weights."
            " Their state is counted, but not the time or activations of a step that uses them."
        )
    if share := share_of(lambda operator: "convolution" in operator.name):
        yield f"Convolutions are {share:.1%} of the compute. Their rule is untested on GPUs."
    if machine.is_gpu:
        yield from _unlike_a_gpu(traced, step)
    if reason := traced.cannot_split(2):
        yield f"It has no tensor parallelism: {reason}."
    elif step.split_share < _MOSTLY:
        yield f"Its plan lets tensor parallelism split only {step.split_share:.0%} of the weights."
    if traced.experts:
        yield (
            "The router is assumed to give the fullest expert-parallel rank"
            f" {step.execution.imbalance:g} times the mean number of tokens. Set that with"
            " `imbalance`; `expert_parallel` measures it."
        )
    if machine.warning:
        yield f"The machine's records are marked: {machine.warning}."


def _without_rules(step: TracedStep, shares: np.ndarray) -> Iterator[str]:
    unknown: dict[str, float] = defaultdict(float)
    for operator, share in zip(step.trace.operators, shares, strict=True):
        if not operator.has_rule:
            unknown[operator.name] += share
    for name in sorted(unknown, key=unknown.__getitem__, reverse=True)[:_MOST_NAMED]:
        yield (
            f"{name} has no cost rule, and is costed by its bytes alone: {unknown[name]:.1%} of the"
            " compute, which may really be far more. MFU leaves its FLOPs out."
        )


def _unlike_a_gpu(traced: TracedModel, step: TracedStep) -> Iterator[str]:
    if any(isinstance(module, nn.RNNBase) for module in traced.work.module.modules()):
        yield "Recurrent layers are traced as a CPU runs them. cuDNN's times will be far off."
    unfused = [o.module for o in step.trace.operators if o.name == "safe_softmax"]
    if unfused:
        yield (
            f"Attention in {unfused[0] or 'the model itself'} is traced unfused. A GPU may fuse it,"
            " and then needs far less memory and time."
        )
