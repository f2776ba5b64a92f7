"""Says what to fix in a script, from one run's evidence, with its share of the step."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

from torchrig.core import locations
from torchrig.core.errors import counted, listed
from torchrig.core.formatting import amount, percent
from torchrig.features.script.names import COMPILATION, DATA, ORDINARY, REST
from torchrig.features.script.steps import NOTABLE_SHARE, ScriptRun

_LEAST_GROWTH_BYTES = 2**14  # in a step. The watcher's own log and a list of losses take less
_LARGE_REST = 0.25
Advice = tuple[str, bool]  # a sentence, and whether it is an alarm


def advice(run: ScriptRun) -> Iterator[Advice]:
    rules = (_recompilations, _straggler, _loader, _rest, _synchronisations, _memory, _uneven)
    for rule in rules:
        yield from rule(run)


def _of_step(seconds: float, run: ScriptRun) -> str:
    return f"{amount(seconds, 's')} ({percent(max(1e-4, seconds / run.step_s))} of a step)"


def _place(found: dict[str, Any]) -> str:
    file = found["file"].rpartition("site-packages/")[2]
    return f"{locations.shorten(Path(file), Path.cwd())}:{found['line']}"


def _loader(run: ScriptRun) -> Iterator[Advice]:
    if (wait_s := run.phase_medians()[DATA]) < NOTABLE_SHARE * run.step_s:
        return
    remedy = "It has no workers, so set num_workers to load batches while the model runs"
    if run.workers:
        remedy = f"It has {counted(run.workers, 'worker')}: add more, or make a sample cheaper"
    text = f"the data loader cannot keep up: waiting for it takes {_of_step(wait_s, run)}"
    yield f"{text}. {remedy}", True


def _rest(run: ScriptRun) -> Iterator[Advice]:
    if (rest_s := run.phase_medians()[REST]) < _LARGE_REST * run.step_s:
        return
    causes = "logging, metrics and gradient clipping"
    if not run.has_loader:
        causes = f"making batches without a DataLoader, {causes}"
    text = f"{_of_step(rest_s, run)} is spent outside the model and the optimizer"
    yield f"{text}. That includes {causes}, and the trace shows its operators", False


def _synchronisations(run: ScriptRun) -> Iterator[Advice]:
    report = run.reports[run.shown_rank]
    by_call: dict[str, dict[str, Any]] = {}  # only rank 0 may log
    for each in (report, *run.reports):
        for found in each.get("synchronisations", []):
            by_call.setdefault(f"{found['call']} at {_place(found)}", found)
    if not by_call:
        return
    calls = listed(sorted(by_call, key=lambda name: -by_call[name]["wait_s"]))
    wait = _of_step(sum(found["wait_s"] for found in by_call.values()), run)
    remedy = "Keep the value on the device, and read it every few steps"
    if report["device"] == "cpu":
        cost = f"On this CPU that takes {wait}, but on a GPU the host would wait for it"
        yield f"{calls} is a synchronisation in every step. {cost}. {remedy}", False
    else:
        cost = f"The host waits {wait} there, and cannot queue work ahead"
        yield f"{calls} is a synchronisation in every step. {cost}. {remedy}", True


def _recompilations(run: ScriptRun) -> Iterator[Advice]:
    times = [time for time, kind in zip(run.times, run.kinds, strict=True) if kind == COMPILATION]
    if not times:
        return
    usual_s = run.step_s if ORDINARY in run.kinds else 0
    lost_s = max(0.0, sum(times) - usual_s * len(times))
    text = (
        f"torch.compile recompiled in {len(times)} of {counted(len(run.times), 'step')}, which "
        f"took {amount(lost_s, 's')} ({percent(lost_s / sum(run.times))} of their time)"
    )
    for found in [each for report in run.reports for each in report["recompilations"]][:1]:
        text += f". {found['function']} at {_place(found)} failed the guard `{found['reason']}`"
    yield f"{text}. Keep shapes and Python values fixed, or mark them as dynamic", True


def _straggler(run: ScriptRun) -> Iterator[Advice]:
    if late := run.straggler:
        text = f"rank {late.rank} is a straggler: the others wait {_of_step(late.late_s, run)}"
        yield f"{text} for it, most of which it loses in the {late.phase} phase", True


def _memory(run: ScriptRun) -> Iterator[Advice]:
    for report in run.reports:
        growth = [(b - a) / (end - start) for (start, a), (end, b) in pairwise(report["memory"])]
        is_steady = len(growth) >= 4 and fmean(each > 0 for each in growth) >= 0.85
        if is_steady and (per_step := median(growth)) >= _LEAST_GROWTH_BYTES:
            where = f" on rank {report['rank']}" if len(run.reports) > 1 else ""
            share = percent(per_step / report["memory"][-1][1])
            text = f"memory grows by {amount(per_step, 'B')} in every step{where} ({share} of"
            yield f"{text} what is in use). Look for tensors that are kept in a list or a sum", True
            return


def _uneven(run: ScriptRun) -> Iterator[Advice]:
    """The median hides steps that are rare and slow, which a whole run still pays for."""
    if ORDINARY not in run.kinds:
        kinds = listed(list(dict.fromkeys(run.kinds)))
        yield f"no step was an ordinary one, so its times include {kinds}", True
    extra = Counter[str]()
    for time, kind in zip(run.times, run.kinds, strict=True):
        if kind != COMPILATION:
            extra[kind] += time - run.step_s  # type: ignore[assignment]
    steps = len(run.times) - run.kinds.count(COMPILATION)
    if steps and (mean_extra_s := extra.total() / steps) >= NOTABLE_SHARE * run.step_s:
        kind = extra.most_common(1)[0][0]
        cause = "slow steps of no known kind" if kind == ORDINARY else f"steps with {kind}"
        text = f"the mean step takes {_of_step(mean_extra_s, run)} longer than the median"
        yield f"{text}, mostly because of {cause}", False
