"""Knows the usual names of a table's columns, and turns their cells into numbers."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from torchrig.features.convergence.curves.intervals import Values
from torchrig.features.convergence.curves.readers.series import EPOCH, STEP

# The usual names for each role, as `_simplify` spells them, and with the most telling first.
_NAMES_BY_ROLE = {
    STEP: "global_step train_global_step trainer_global_step step steps train_step current_steps"
    " iteration iter iter_num iterations update updates num_updates total_timesteps"
    " time_total_timesteps timesteps training_iteration batch batch_idx",
    EPOCH: "epoch epochs train_epoch",
    "token": "tokens tokens_seen",
    "seconds": "seconds runtime relative_time_process elapsed",
    "clock": "wall_time timestamp",
    "group": "group arm variant",
    "run": "run run_name name dir_name experiment experiment_key trial fold repeat",
    "run_id": "run_id run_uuid",
    "seed": "seed random_seed",
    "split": "split phase stage mode subset set",
    "metric": "key metric tag metric_name metricname variable",
    "value": "value metric_value metricvalue",
}
AXES = (STEP, EPOCH, "token")  # the roles that count a run's progress, the preferred one first
# The names of well-known hyperparameters and other settings, in which runs may differ.
SETTING_NAMES = re.compile(
    r"lr|learning.?rate|wd|weight.?decay|bs|batch(.?size)?|dropout|momentum|warmup|alpha|beta\d?"
    r"|gamma|eps|rank|layers?|depth|width|dim|heads?|experts?|gpus?|clip|temp(erature)?|len(gth)?"
    r"|optimizer|model|precision|dtype|dataset|method|config",
    re.IGNORECASE,
)
_NOT_LOGGED = ["", "na", "n/a", "#n/a", "<na>", "none", "null", "-", "--"]
_NOT_A_NUMBER = ["nan", "-nan", "+nan"]


def _simplify(header: str) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", header.lower()))


def headers_by_role(headers: Iterable[str]) -> dict[str, list[str]]:
    """Return the headers that may have each role, with the most telling first."""
    # wandb's own `_step` counts calls of `log`, so a plain `step` goes before it.
    ordered = sorted(headers, key=lambda header: header.startswith("_"))
    simple_names = {header: _simplify(header) for header in ordered}
    roles = {}
    for role, names in _NAMES_BY_ROLE.items():
        matches = [header for header in ordered if simple_names[header] in names.split()]
        if matches:
            roles[role] = sorted(matches, key=lambda name: names.split().index(simple_names[name]))
    return roles


def has_axis(headers: Iterable[str]) -> bool:
    return any(role in AXES for role in headers_by_role(headers))


def to_numbers(cells: pd.Series) -> tuple[Values, str | None]:
    """Return a column's numbers, and its first cell that is no number, if there is one.

    A cell that was not logged becomes NaN. To differ from that, a logged NaN becomes infinity.
    """
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(dtype=float), None

    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(dtype=float, copy=True)
    is_unparsed = np.isnan(numbers) & (cells.notna() & (cells != "")).to_numpy()
    if not is_unparsed.any():
        return numbers, None

    texts = cells[is_unparsed].astype(str).str.strip().str.lower()
    # Take the number out of `tensor(3.2, device=...)`, and drop a final percent sign.
    texts = texts.str.replace(r"^tensor\(([^,)]+).*|%$", r"\1", regex=True)
    texts = texts.str.replace(r"^(-?\d+),(\d+)", r"\1.\2", regex=True)  # a decimal comma
    repaired = pd.to_numeric(texts.mask(texts.isin(_NOT_A_NUMBER), "inf"), errors="coerce")
    numbers[is_unparsed] = repaired
    unreadable = texts[repaired.isna() & ~texts.isin(_NOT_LOGGED)]
    return numbers, unreadable.iloc[0] if len(unreadable) else None
