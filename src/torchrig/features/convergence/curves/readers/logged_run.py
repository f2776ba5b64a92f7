"""Joins all that one run logged, in one file or several, into a curve of one metric.

Trainer is that of transformers. It leaves NaN out of the loss that it logs, so a run that has
diverged shows a loss of 0, and only its gradient norm is NaN.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.points import order_points
from torchrig.features.convergence.curves.readers.files import Format, Log
from torchrig.features.convergence.curves.readers.series import Series

_PRINTED_PRECISION = 2e-3  # a log may round to three or four digits
_SMALL_LOSS = 0.01  # from below this, a healthy loss may be rounded to 0
_FAILED_STEPS = 2  # a loss scaler skips single steps, but not this many at the end of a run


class LoggedCurve(NamedTuple):
    points: pd.DataFrame  # with a rising `step`, the metric as `loss`, and `seconds` or NaN
    unit: str  # what `step` counts
    notes: list[str]


@dataclass
class LoggedRun:
    name: str
    pieces: list[tuple[Log, Series]] = field(default_factory=list)  # each series, with its file

    def metrics(self) -> set[str]:
        return {series.metric for _, series in self.pieces}

    def main_metrics(self) -> set[str]:
        """Leave out what the run only printed, if it also wrote a file of metrics."""
        written = {series.metric for log, series in self.pieces if log.format != Format.TEXT}
        return written if any(map(metric_names.direction, written)) else self.metrics()

    def has(self, metric: str) -> bool:
        return bool(self._pieces_by_format(metric))

    def curve(self, metric: str) -> LoggedCurve:
        """Return a metric's curve, which ends in NaN if the run's training diverged."""
        points, unit, notes = self._join_formats(metric)
        if metric_names.is_whole_loss(metric) and _falls_to_zero(points["loss"].to_numpy()):
            zero_means_nan = self._has_diverged() or self._is_trainer_without_norms()
            if not zero_means_nan:
                raise RigError(
                    f"The {metric} of {self.name} drops to exactly 0, which is how some trainers"
                    " log NaN. If the run diverged, write NaN there. Or name another --metric."
                )
            nonzero_at = np.flatnonzero(points["loss"].to_numpy())
            first_zero = nonzero_at[-1] + 1 if len(nonzero_at) else 0
            points.loc[points.index[first_zero:], "loss"] = np.nan
            notes.append(f"{self.name} diverged, and logged its NaN as a loss of 0.")
        elif np.isfinite(points["loss"].iloc[-1]) and self._has_diverged():
            points.loc[points.index[-1], "loss"] = np.nan
            notes.append(f"The training of {self.name} ends in NaN, so it counts as diverged.")
        elif np.isfinite(points["loss"].iloc[-1]) and self._may_hide_divergence(metric):
            raise RigError(
                f"The last gradient norm of {self.name} is NaN, and its {metric} cannot tell a"
                " skipped step from divergence. Evaluate the run, and name that --metric."
            )
        return LoggedCurve(points, unit, notes)

    def _pieces_by_format(self, metric: str) -> dict[Format, list[tuple[Log, Series]]]:
        """Return the metric's pieces in each format that has it, the preferred format first."""
        result = {}
        for file_format in sorted({log.format for log, _ in self.pieces}):
            pieces = [(log, series) for log, series in self.pieces if log.format == file_format]
            spelling = metric_names.find_spelling(metric, {series.metric for _, series in pieces})
            if spelling:
                result[file_format] = [
                    (log, series) for log, series in pieces if series.metric == spelling
                ]
        return result

    def _join_formats(self, metric: str) -> LoggedCurve:
        """Take the format that goes furthest. Formats that disagree are not of the same run."""
        pieces_by_format = self._pieces_by_format(metric)
        if len(pieces_by_format) > 1:
            pieces_by_format.pop(Format.TEXT, None)
        first_pieces, *other_formats = pieces_by_format.values()

        best = self._join_files(first_pieces)
        for pieces in other_formats:
            other = self._join_files(pieces)
            if other.unit != best.unit:
                continue
            both = best.points.merge(other.points, on="step").dropna(subset=["loss_x", "loss_y"])
            if not np.allclose(both["loss_x"], both["loss_y"], _PRINTED_PRECISION, atol=1e-4):
                first_log, _ = first_pieces[0]
                other_log, _ = pieces[0]
                raise RigError(
                    f"{first_log.file} and {other_log.file} seem to be of one run, but"
                    f" their {metric} differs. Give only one of them, or give each run a folder."
                )
            if other.points["step"].iloc[-1] > best.points["step"].iloc[-1]:
                best = other
        return best

    def _join_files(self, pieces: list[tuple[Log, Series]]) -> LoggedCurve:
        """Join the files of a run that was resumed."""
        _, first_series = pieces[0]
        unit = first_series.unit
        frames: list[pd.DataFrame] = []
        for log, series in sorted(pieces, key=lambda piece: piece[1].steps.min()):
            if series.problem:
                raise RigError(f"{log.file} cannot be read as curves. {series.problem}")
            if series.unit != unit:
                raise RigError(f"{self.name} is logged both by {unit} and by {series.unit}.")
            seconds = np.nan if series.seconds is None else series.seconds
            losses = np.where(np.isfinite(series.values), series.values, np.nan)
            frame = pd.DataFrame({"step": series.steps, "loss": losses, "seconds": seconds})
            # Restart a later file's clock at 0, so that the pause before it does not count.
            # `runs.group_runs` then continues the clock from the file before.
            if frames:
                frame["seconds"] -= frame["seconds"].iloc[0]
            frames.append(frame)
        points, notes = order_points(pd.concat(frames, ignore_index=True), self.name)
        return LoggedCurve(points.copy(), unit, notes)

    def _gradient_norm_name(self) -> str | None:
        return metric_names.find_spelling("grad_norm", self.metrics())

    def _latest_values(self, metric: str) -> np.ndarray:
        """Return a metric's values by rising step, from the series that goes furthest."""
        pieces = [series for _, series in self.pieces if series.metric == metric]
        latest = max(reversed(pieces), key=lambda series: series.steps.max())
        return latest.values[np.argsort(latest.steps, kind="stable")]

    def _is_trainer_without_norms(self) -> bool:
        is_trainer = any(log.format == Format.TRAINER_STATE for log, _ in self.pieces)
        return is_trainer and not self._gradient_norm_name()

    def _may_hide_divergence(self, metric: str) -> bool:
        """Whether `metric` is the training loss, and the gradient norm has just turned NaN."""
        norm_name = self._gradient_norm_name()
        if not norm_name or metric_names.meaning(metric) != metric_names.meaning("loss"):
            return False
        is_finite = np.isfinite(self._latest_values(norm_name))
        return bool(is_finite.any() and not is_finite[-1])

    def _has_diverged(self) -> bool:
        """Whether training ends in NaN, which the last evaluation may be too early to show.

        Trainer leaves NaN out of the loss that it logs, so only its gradient norm tells.
        """
        loss_name = metric_names.find_spelling("loss", self.main_metrics())
        losses = self._latest_values(loss_name) if loss_name else np.ones(1)
        if _ends_in_nan(losses):
            return True
        norm_name = self._gradient_norm_name()
        if not norm_name:
            return self._is_trainer_without_norms() and _falls_to_zero(losses)
        norms = self._latest_values(norm_name)
        return _ends_in_nan(norms) or (_falls_to_zero(losses) and not np.isfinite(norms[-1]))


def _ends_in_nan(values: np.ndarray) -> bool:
    """Whether values that were mostly finite end in at least `_FAILED_STEPS` that are not."""
    finite_at = np.flatnonzero(np.isfinite(values))
    if not len(finite_at):
        return False
    length_to_last_finite = finite_at[-1] + 1
    was_mostly_finite = len(finite_at) > length_to_last_finite / 2
    final_nan_count = len(values) - length_to_last_finite
    return bool(was_mostly_finite and final_nan_count >= _FAILED_STEPS)


def _falls_to_zero(losses: np.ndarray) -> bool:
    """Whether the losses end in 0, without having come close enough to be rounded to it."""
    nonzero = losses[losses != 0]
    came_close_to_zero = len(nonzero) > 0 and abs(nonzero[-1]) < _SMALL_LOSS
    return bool(losses[-1] == 0 and not came_close_to_zero)
