"""Puts the points that one run logged in order, and refuses those that cannot be of one run."""

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError, counted


def order_points(points: pd.DataFrame, run_name: object) -> tuple[pd.DataFrame, list[str]]:
    """Return one line for each step, in rising order, and notes on the lines that were left out.

    `points` has the columns step and loss, in the order in which they were logged. If a resumed
    run has logged a step twice, the later line counts.
    """
    notes = []
    if not points["step"].is_unique:
        _require_one_run(points, run_name)
        distinct_count = len(points.drop_duplicates(["step", "loss"]))
        points = points.drop_duplicates("step", keep="last")
        if len(points) < distinct_count:
            repeats = counted(distinct_count - len(points), "step")
            notes.append(f"{run_name} logged {repeats} again, and the later values count.")
    points = points.sort_values("step")

    is_gap = _find_gaps(points["loss"].to_numpy())
    if is_gap.any():
        gaps = counted(int(is_gap.sum()), "NaN")
        notes.append(f"{run_name} went on with finite values, so its curve leaves out {gaps}.")
    return points[~is_gap], notes


def _require_one_run(points: pd.DataFrame, run_name: object) -> None:
    """Refuse points whose repeated steps look like several runs, and not like a resumed one.

    An attempt is a stretch of rising steps. A resumed run has few attempts for its number of steps,
    and does not start from the beginning once it has reached the end.
    """
    steps = points.drop_duplicates(["step", "loss"])["step"].to_numpy()
    if len(np.unique(steps)) == len(steps):
        return
    attempts = np.split(steps, np.flatnonzero(np.diff(steps) <= 0) + 1)
    restart_count = len(attempts) - 1
    is_one_run = restart_count <= len(np.unique(steps)) / 2

    reached = attempts[0][-1]
    for attempt in attempts[1:]:
        starts_anew = attempt[0] <= steps[0]
        if starts_anew and reached >= steps.max():
            is_one_run = False
        reached = max(reached, attempt[-1])

    if not is_one_run:
        repeated_step = steps[pd.Index(steps).duplicated()][0]
        raise RigError(
            f"{run_name} has different values at step {repeated_step:,.10g}, and does not look like"
            " a resumed run. If it holds several runs, splits or epochs, tell them apart with a"
            " column `run`, `split` or `epoch`, or give each run a file."
        )


def _find_gaps(losses: np.ndarray) -> np.ndarray:
    """Return a mask of the gaps, which are the NaNs that do not mean that the run diverged.

    A run that diverges stays NaN. A NaN before the last finite loss is a skipped batch, or fills a
    row that has no evaluation. The NaNs at the end are gaps too, if there are no more of them than
    usually lie between two finite losses.
    """
    is_gap = ~np.isfinite(losses)
    finite_at = np.flatnonzero(~is_gap)
    if not len(finite_at):
        return np.zeros_like(is_gap)

    gap_lengths = np.diff(finite_at) - 1
    usual_gap = np.median(gap_lengths) if len(gap_lengths) > 1 else 0
    final_nan_count = len(losses) - 1 - finite_at[-1]
    if final_nan_count > usual_gap:
        is_gap[finite_at[-1] :] = False
    return is_gap
