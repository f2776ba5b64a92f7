"""The result of a compare: a verdict for each module call, and the end-to-end errors."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from torchrig.core.errors import counted
from torchrig.core.formatting import percent

SOUND = "sound"
FAULTY = "faulty"
OVERFLOW = "overflow or NaN"
ILL_CONDITIONED = "ill-conditioned"
NOT_CHECKED = "not checked"
WITHIN = "judged within its parent"  # a shard, a part of compiled code, or unable to run alone
_BY_SEVERITY = (SOUND, WITHIN, NOT_CHECKED, ILL_CONDITIONED, FAULTY, OVERFLOW)


@dataclass(frozen=True)
class Verdict:
    """The result of checking one call of one module in isolation."""

    name: str  # as in named_modules(); the model itself is ""
    call: int  # which of the module's calls, from 0
    module: str  # the name of its class
    verdict: str
    direction: str = ""  # forward, backward, buffer or optimizer
    tensor: str = ""  # the name of the tensor that the verdict is about
    error: float = math.nan  # that tensor's relative error against float64
    explained: float = math.nan  # the relative error that rounding explains
    precision: str = ""  # what the candidate ran in when it got this verdict
    reason: str = ""  # why it was not judged alone, or else what is wrong with `tensor`
    local_error: float = math.nan  # its outputs' error, in the candidate's own precision
    ranks: tuple[int, ...] = ()  # the ranks at fault, for a sharded candidate
    symptom: str = ""  # what else is known of the fault, as a clause
    operator: str = ""  # the first operator at fault
    source: str = ""  # FILE:LINE of the user's code that calls it
    ran: bool = True  # False for a module that is never called

    @property
    def is_culprit(self) -> bool:
        return self.verdict in (FAULTY, OVERFLOW)

    @property
    def score(self) -> float:
        """The error as a multiple of what rounding explains."""
        if self.verdict == OVERFLOW or self.explained == 0:
            return math.inf if self.is_culprit else 0.0
        ratio = self.error / self.explained
        return ratio if ratio >= 0 else 0.0  # it is NaN for a call that was not checked

    @property
    def severity(self) -> tuple[int, float]:
        """A sort key that is larger for a worse verdict."""
        return _BY_SEVERITY.index(self.verdict), self.score

    def __str__(self) -> str:
        which_call = f", call {self.call + 1}" if self.call else ""
        subject = f"{self.name or 'The model itself'} ({self.module}{which_call})"
        if self.verdict == NOT_CHECKED:
            return f"{subject} was not checked: {self.reason}."
        if self.verdict == WITHIN:
            return f"{subject} was {WITHIN}: {self.reason}."

        precision = self.precision + _on_ranks(self.ranks)
        if self.verdict == OVERFLOW:
            return (
                f"{subject} is where overflow or NaN begins: {self.direction}, in {self.tensor}, in"
                f" {precision}.{self._details}"
            )
        summary = f"{subject} is {self.verdict} in {precision}"
        if self.verdict == SOUND:
            return f"{summary}."
        sizes = f"is off by {percent(self.error)}, and rounding explains {percent(self.explained)}"
        return f"{summary}: {self.direction}, {self.tensor} {self.reason or sizes}.{self._details}"

    @property
    def _details(self) -> str:
        details = f" {self.symptom[0].upper()}{self.symptom[1:]}." if self.symptom else ""
        if self.operator:
            details += f" The first operator at fault is {self.operator}"
            details += f", at {self.source}." if self.source else "."
        return details


@dataclass(frozen=True)
class Difference:
    """How one tensor differs between the candidate's whole run and the reference's.

    All four numbers are NaN if the difference is not finite.
    """

    name: str
    call: int
    kind: str  # output, output gradient, parameter gradient or buffer
    tensor: str
    l1: float  # the mean absolute error
    relative: float  # the L2 norm of the error, over that of the reference's tensor
    maximum: float  # the largest absolute error
    cosine: float  # the cosine similarity


@dataclass(frozen=True)
class Diagnosis:
    """What a compare found. Printed, it is a summary that names the faults."""

    calls: list[Verdict]  # in the order in which they end, then the modules that were never called
    end_to_end: list[Difference]
    precision: str
    notes: list[str] = field(default_factory=list)
    reproducers: dict[str, Path] = field(default_factory=dict)  # a script for each culprit
    # A sentence for each promised check that did not run or could not decide, with the reason.
    skipped: list[str] = field(default_factory=list)

    @property
    def faults(self) -> list[Verdict]:
        """Each culprit's worst call, worst first."""
        worst: dict[str, Verdict] = {}
        for call in sorted(self.calls, key=lambda call: call.severity, reverse=True):
            if call.is_culprit:
                worst.setdefault(call.name, call)
        return list(worst.values())

    @property
    def culprits(self) -> list[str]:
        return [fault.name for fault in self.faults]

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def complete(self) -> bool:
        """Whether no check was skipped, and every call was checked, alone or within its parent."""
        return not self.missed and not self.skipped

    @property
    def missed(self) -> list[Verdict]:
        """The calls that ran but could not be checked."""
        return [call for call in self.not_checked if call.ran]

    @property
    def ill_conditioned(self) -> list[Verdict]:
        return [call for call in self.calls if call.verdict == ILL_CONDITIONED]

    @property
    def not_checked(self) -> list[Verdict]:
        """The calls that were `missed`, and the modules that were never called."""
        return [call for call in self.calls if call.verdict == NOT_CHECKED]

    def __str__(self) -> str:
        lines = [f"Incomplete: {reason}" for reason in self.skipped]
        if self.missed:
            lines.append(f"Incomplete: {counted(len(self.missed), 'call')} could not be checked.")
            lines += _first_few(self.missed)
        lines.append(f"{counted(len(self.calls), 'call')} in {self.precision}: {self._tally()}.")
        lines += [str(fault) for fault in self.faults]
        lines += _first_few(self.ill_conditioned)
        lines += _first_few([call for call in self.not_checked if not call.ran])
        lines += self.notes
        lines += [f"Reproducer: {path}" for path in self.reproducers.values()]
        return "\n".join(lines)

    def _tally(self) -> str:
        """Count the calls by their verdicts, as in "12 sound, 1 faulty"."""
        verdicts = [call.verdict for call in self.calls if call.ran]
        counts = {verdict: verdicts.count(verdict) for verdict in _BY_SEVERITY}
        counts["never called"] = len(self.calls) - len(verdicts)
        return ", ".join(f"{count} {verdict}" for verdict, count in counts.items() if count)


def _first_few(calls: list[Verdict]) -> list[str]:
    lines = [str(call) for call in calls[:5]]
    if len(calls) > 5:
        lines.append(f"... and {len(calls) - 5} more that are {calls[0].verdict}.")
    return lines


def _on_ranks(ranks: tuple[int, ...]) -> str:
    if not ranks:
        return ""
    return f" on rank {ranks[0]}" if len(ranks) == 1 else f" on ranks {', '.join(map(str, ranks))}"
