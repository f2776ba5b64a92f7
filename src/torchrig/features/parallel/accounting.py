"""Checks a strategy's state and collectives against theory, and records its peak memory.

The state is what a rank holds of the weights, the gradients and the optimizer's state. The theory
is the strategy's own formula for those bytes, or for the collectives of one step.
"""

from typing import Any

from torchrig.core.metrics import Metric
from torchrig.features.parallel import ranks, traffic
from torchrig.features.parallel.protocol import ParallelStrategy
from torchrig.features.parallel.rank_group import RankGroup

STATE_PER_RANK = Metric("state_per_rank", "B", "lower", discrete=True)
STATE_BY_FORMULA = Metric("state_by_formula", "B", discrete=True)
COMMUNICATED = Metric("communicated", "B", "lower", discrete=True)


def check_state(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> bool:
    """Record each kind of state as a mean over the ranks, and check its total against theory."""
    ctx = group.ctx
    held_by_rank = group.gather(lambda strategy: strategy.state_bytes())
    expected = group.gather(lambda strategy: strategy.state_in_theory())[0]
    unpadded = group.gather(lambda strategy: strategy.state_in_theory(padded=False))[0]

    passed = True
    for state in held_by_rank[0]:
        state_labels: dict[str, Any] = {"state": state} | labels
        total = sum(held[state] for held in held_by_rank)
        ctx.record(STATE_PER_RANK, total / group.size, **state_labels)
        if state in expected:
            ctx.record(STATE_BY_FORMULA, unpadded[state] / group.size, **state_labels)
            excess = total - expected[state]
            passed &= ctx.check("state bytes match theory", excess, 0, **state_labels)
    return passed


def check_traffic(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> bool:
    """Check each rank's collectives in one step against theory, if the strategy has a theory."""
    ctx = group.ctx
    if group.gather(lambda strategy: strategy.traffic_in_theory())[0] is None:
        return True

    seen = group.ask_locally(lambda strategy: traffic.observe(strategy.step), if_idle={})
    # The theory is asked for again, since with experts it depends on how this step routed tokens.
    theory = group.ask_locally(lambda strategy: strategy.traffic_in_theory()) or {}
    passed = ctx.check("collectives match theory", traffic.mismatch(seen, theory), 0, **labels)

    by_rank = ctx.gather((seen, theory))
    seen_on_rank_0, theory_on_rank_0 = by_rank[0]
    for line in _describe_traffic(seen_on_rank_0, theory_on_rank_0):
        ctx.table("Collectives in one step, on rank 0", [labels | line])
    most_bytes = max(traffic.total_bytes(sent) for sent, _ in by_rank)
    ctx.record(COMMUNICATED, most_bytes, **labels)
    return passed


def record_peak(group: RankGroup[ParallelStrategy], labels: dict[str, Any]) -> int:
    """Record the largest peak memory of any rank. Returns it, or 0 where it is not known."""
    peaks = [peak for peak in group.gather(lambda strategy: strategy.peak_bytes()) if peak]
    ranks.record_peak(group.ctx, max(peaks, default=None), **labels)
    return max(peaks, default=0)


def _describe_traffic(seen: traffic.Traffic, theory: traffic.Traffic) -> list[dict[str, Any]]:
    lines = []
    for kind in sorted(seen | theory):
        count, size = seen.get(kind, (0, 0))
        expected_count, expected_size = theory.get(kind, (0, 0))
        line = {"collective": kind, "count": count, "bytes": size}
        lines.append(line | {"count in theory": expected_count, "bytes in theory": expected_size})
    return lines
