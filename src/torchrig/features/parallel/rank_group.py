"""Builds an object on the first few ranks of a job, and lets the idle ranks keep in step."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

from torch.distributed import ProcessGroup

from torchrig.checks.step import Comparison
from torchrig.features.parallel import ranks
from torchrig.worker import verdicts
from torchrig.worker.context import Context
from torchrig.worker.timing.engine import Variant

Member = TypeVar("Member")
Value = TypeVar("Value")


class RankGroup(Generic[Member]):
    """Holds one object, the member, on each of the first `size` ranks. It is often a strategy.

    The other ranks are idle and have no member. They must still make every call, since most of the
    methods are collectives over the whole job.
    """

    def __init__(self, ctx: Context, size: int, build: Callable[[ProcessGroup], Member]) -> None:
        self.ctx = ctx
        self.size = size
        group = ranks.subgroup(size)
        self._member = build(group) if ctx.rank < size else None

    def ask_locally(self, ask: Callable[[Member], Value], if_idle: Any = None) -> Value:
        """Return the answer of this rank's member, or `if_idle` if this rank has none."""
        return if_idle if self._member is None else ask(self._member)

    def gather(self, ask: Callable[[Member], Value]) -> list[Value]:
        """Return each member's answer, on every rank."""
        answers: list[Any] = self.ctx.gather(self.ask_locally(ask))
        return answers[: self.size]

    def check(
        self,
        compare: Callable[[Member], Iterable[Comparison]],
        labels: Mapping[str, Any],
        *,
        control: bool = False,
    ) -> bool:
        """Record the members' comparisons as checks, and return whether all of them passed.

        With `control`, a comparison passes if its error is over its tolerance.
        """
        checks = [
            verdicts.make(
                comparison.name,
                comparison.error,
                comparison.tolerance,
                control,
                {**labels, **comparison.labels},
                self.ctx.rank_if_several,
            )
            for comparison in self.ask_locally(compare, if_idle=())
        ]
        return self.ctx.settle(checks, point="of a strategy")

    def variants(self, pick: Callable[[Member], Mapping[str, Variant]]) -> dict[str, Variant]:
        """Return the member's steps to time, by name. An idle rank gets steps that do nothing."""
        steps = dict(self.ask_locally(pick, if_idle={}))
        # How many calls are timed together depends on whether a step has a set-up. All ranks must
        # agree on that number, so an idle step has a set-up wherever rank 0's step has one.
        has_setup = {name: step.setup is not None for name, step in steps.items()}
        for name, needs_setup in self.ctx.gather(has_setup)[0].items():
            steps.setdefault(name, Variant(ranks.idle, setup=ranks.idle if needs_setup else None))
        return steps

    def variant(self, pick: Callable[[Member], Callable[[], object]]) -> Variant:
        """Return one step of the member to time. On an idle rank the step does nothing."""
        return Variant(self.ask_locally(pick, if_idle=ranks.idle))
