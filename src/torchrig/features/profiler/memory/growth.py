"""Finds the source lines whose memory grows from step to step."""

import math
from typing import Any

import numpy as np

from torchrig.features.profiler.memory.history import History
from torchrig.features.profiler.memory.stacks import OUR_OWN
from torchrig.features.profiler.memory.steps import FEWEST_STEPS

_MOST_COMPARED_STEPS = 1000  # a longer history is thinned out evenly
# A leak must gain tensors in this many steps. Or else it must gain bytes in a larger number of
# steps, since a few batches in a row may grow in size without any leak.
_FEWEST_GAINS_IN_NUMBER = 3
_FEWEST_GAINS_IN_SIZE = 5


def find_leaks(history: History, moments: np.ndarray) -> list[dict[str, Any]]:
    """Return the sources that never shrink between steps, and still grow in the last third.

    `moments` has one moment of each step, at the same place in every step.
    """
    if len(moments) < FEWEST_STEPS:
        return []
    stride = math.ceil(len(moments) / _MOST_COMPARED_STEPS)
    moments = moments[::stride]
    interval_count = len(moments) - 1

    sizes = history.sum_by_source(history.size, moments)  # (sources, moments)
    counts = history.sum_by_source(np.ones_like(history.size), moments)
    changes = np.diff(sizes)  # (sources, intervals)

    gains_tensors = (np.diff(counts) > 0) & (changes > 0)
    grows_in_number = gains_tensors.sum(axis=1) >= min(_FEWEST_GAINS_IN_NUMBER, interval_count)
    grows_in_size = (changes > 0).sum(axis=1) >= _FEWEST_GAINS_IN_SIZE
    never_shrinks = (changes >= 0).all(axis=1)
    still_grows = changes[:, 2 * interval_count // 3 :].any(axis=1)
    is_leak = (grows_in_number | grows_in_size) & never_shrinks & still_grows

    leaks: list[dict[str, Any]] = [
        {
            "source": history.sources[source],
            "bytes_per_step": round(changes[source].mean() / stride),
            "bytes": int(sizes[source, -1]),
        }
        for source in np.flatnonzero(is_leak)
        if history.sources[source] != OUR_OWN.source
    ]
    return sorted(leaks, key=lambda leak: -leak["bytes_per_step"])
