"""Checks that a port's norms update their running statistics as the reference's do.

No output of a training step depends on the running statistics, so comparing outputs cannot show a
wrong momentum. That is a common mistake, since `momentum` in Keras and Flax is one minus torch's.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from torchrig.features.accuracy.diagnosis import FAULTY, Verdict
from torchrig.features.accuracy.ports.pairs import CallTree, Pair


def find_other_momenta(
    reference: CallTree, candidate: CallTree, verdicts: dict[Pair, Verdict]
) -> Iterator[tuple[Pair, Verdict]]:
    """Yield a fault for each pair of torch's norms that is sound but for its momentum."""
    for pair, verdict in verdicts.items():
        reference_name, _ = pair.reference
        candidate_name, _ = pair.candidate
        expected = reference.model.modules[reference_name]
        actual = candidate.model.modules[candidate_name]
        are_norms = _updates_statistics(expected) and _updates_statistics(actual)
        if verdict.is_culprit or not are_norms:
            continue
        if not _is_same_momentum(actual.momentum, expected.momentum):
            reason = f"has a momentum of {actual.momentum}, and the reference's {expected.momentum}"
            fault = replace(
                verdict,
                verdict=FAULTY,
                direction="buffer",
                tensor="running_mean",
                reason=reason,
                explained=0,
            )
            yield pair, fault


def _updates_statistics(module: nn.Module) -> bool:
    """Whether the module is one of torch's norms, and is updating its running statistics.

    A class with a forward of the user's may mean something else by `momentum`, so it does not
    count.
    """
    is_torchs = type(module).forward.__module__.startswith("torch.nn.")
    return is_torchs and module.training and getattr(module, "track_running_stats", False)


def _is_same_momentum(one: object, other: object) -> bool:
    """Compare floats loosely, since 1 - 0.9 is not quite 0.1. A momentum may also be None."""
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return one == other
