"""Reads the scalars of a TensorBoard event file."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from torchrig.core import event_records
from torchrig.features.convergence.curves.readers.series import Series


def read_events(file: Path) -> list[Series]:
    points_by_tag = defaultdict(list)
    start = 0.0
    for event in event_records.read_events(file):
        start = start or event.wall_time
        for tag, number in event.scalars.items():
            points_by_tag[tag].append((event.step, number, event.wall_time))

    all_series = []
    for tag, points in points_by_tag.items():
        steps, values, wall_times = np.array(points, dtype=float).T
        all_series.append(Series(tag, steps, values, seconds=wall_times - start))
    return all_series
