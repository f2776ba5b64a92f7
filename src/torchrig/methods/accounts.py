"""What a strategy holds and sends, beside theory."""

from typing import Any

from torchrig.methods.team import Team
from torchrig.metrics import Metric
from torchrig.parallel import traffic
from torchrig.parallel.protocol import ParallelStrategy
from torchrig.worker import ranks

STATE_PER_RANK = Metric("state_per_rank", "B", "lower", discrete=True)
STATE_BY_FORMULA = Metric("state_by_formula", "B", discrete=True)


def check_state(team: Team[ParallelStrategy], labels: dict[str, Any]) -> bool:
    held = team.gather(lambda strategy: strategy.state_bytes())
    expected = team.gather(lambda strategy: strategy.state_in_theory())[0]
    formula = team.gather(lambda strategy: strategy.state_in_theory(padded=False))[0]
    ctx, passed = team.ctx, True
    for state in held[0]:
        own: dict[str, Any] = {"state": state} | labels
        total = sum(of_rank[state] for of_rank in held)
        ctx.record(STATE_PER_RANK, total / team.size, **own)
        if state in expected:
            ctx.record(STATE_BY_FORMULA, formula[state] / team.size, **own)
            gap = total - expected[state]
            passed &= ranks.check(ctx, "state bytes match theory", gap, 0, **own)
    return passed


def check_traffic(team: Team[ParallelStrategy], labels: dict[str, Any]) -> bool:
    theory = team.gather(lambda strategy: strategy.traffic_in_theory())
    if theory[0] is None:
        return True
    seen = team.own(lambda strategy: traffic.observe(strategy.step), {})
    expected = team.own(lambda _: theory[team.ctx.rank])
    return ranks.record_traffic(team.ctx, seen, expected or {}, **labels)


def record_peak(team: Team[ParallelStrategy], labels: dict[str, Any]) -> int:
    """Gives the fullest rank's, or 0 where it is not known."""
    known = [peak for peak in team.gather(lambda strategy: strategy.peak_bytes()) if peak]
    ranks.record_peak(team.ctx, max(known, default=None), **labels)
    return max(known, default=0)
