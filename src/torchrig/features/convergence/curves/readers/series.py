"""What every reader returns: the values of one metric of one run, as a file logged them."""

from dataclasses import dataclass, field

from torchrig.core.errors import RigError
from torchrig.features.convergence.curves.intervals import Values

STEP = "step"
EPOCH = "epoch"
ENTRY = "entry"  # of a log that counts neither steps nor epochs


class NotALog(RigError):
    """The file holds no curves. A folder may have such files beside its logs."""


@dataclass(frozen=True)
class Labels:
    """What a file itself says about a run. The rest follows from the file's path."""

    group: str | None = None
    run: str | None = None
    run_id: str | None = None
    seed: str | None = None
    swept: tuple[tuple[str, str], ...] = ()  # settings that differ in the file, as ("lr", "0.1")


@dataclass(frozen=True)
class Series:
    metric: str
    steps: Values  # in the order of logging, so they may repeat
    values: Values  # which are not finite where the run logged NaN
    unit: str = STEP  # what `steps` counts
    seconds: Values | None = None
    labels: Labels = field(default_factory=Labels)
    problem: str | None = None  # why it cannot be judged, which matters only if it is asked for
    settings: dict[str, str] = field(default_factory=dict)  # well-known ones that never change
