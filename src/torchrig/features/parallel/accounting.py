"""Sets a strategy's state, collectives and peak memory against theory."""

from typing import Any

from torchrig.core.metrics import Metric
from torchrig.features.parallel import ranks, traffic
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.features.parallel.rank_group import RankGroup

STATE_PER_RANK = Metric("state_per_rank", "B", "lower", discrete=True)
STATE_BY_FORMULA = Metric("state_by_formula", "B", discrete=True)


def check_state(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> bool:
    held = group.gather(lambda strategy: strategy.state_bytes())
    expected = group.gather(lambda strategy: strategy.state_in_theory())[0]
    formula = group.gather(lambda strategy: strategy.state_in_theory(padded=False))[0]
    ctx, passed = group.ctx, True
    for state in held[0]:
        own: dict[str, Any] = {"state": state} | labels
        total = sum(of_rank[state] for of_rank in held)
        ctx.record(STATE_PER_RANK, total / group.size, **own)
        if state in expected:
            ctx.record(STATE_BY_FORMULA, formula[state] / group.size, **own)
            gap = total - expected[state]
            passed &= ranks.check(ctx, "state bytes match theory", gap, 0, **own)
    return passed


def check_traffic(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> bool:
    if group.gather(lambda strategy: strategy.traffic_in_theory())[0] is None:
        return True
    seen = group.own(lambda strategy: traffic.observe(strategy.step), {})
    expected = group.own(lambda strategy: strategy.traffic_in_theory())  # it may follow a router
    return ranks.record_traffic(group.ctx, seen, expected or {}, **labels)


def record_peak(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> int:
    """Record the largest peak memory of any rank. Gives it, or 0 where it is not known."""
    known = [peak for peak in group.gather(lambda strategy: strategy.peak_bytes()) if peak]
    ranks.record_peak(group.ctx, max(known, default=None), **labels)
    return max(known, default=0)
