"""The rows that a layout on a mesh has beside those of every strategy."""

from typing import Any

from torchrig.features.parallel.context.activations import ACTIVATION_MEMORY, saved_bytes
from torchrig.features.parallel.expert import load
from torchrig.features.parallel.layout import Timed
from torchrig.features.parallel.mesh.strategy import BALANCED
from torchrig.features.parallel.rank_group import RankGroup
from torchrig.params import Mesh


def account(mesh: Mesh, group: RankGroup[Any], labels: dict[str, Any]) -> None:
    if mesh.ep > 1:
        loads = group.gather(lambda split: split.dispatcher.loads)
        load.record_loads(group.ctx, loads, mesh.ep, mesh.tp, labels)
    if mesh.cp > 1:
        sizes = group.gather(lambda split: saved_bytes(split.module, split.step))
        group.ctx.record(ACTIVATION_MEMORY, max(sizes), **labels)


def record_times(timed: Timed) -> None:
    timed.record_step()
    if (timed.layout, BALANCED) in timed.timings.samples:
        pairs = zip(timed.seconds(), timed.seconds(BALANCED), strict=True)
        waits = [routed - balanced for routed, balanced in pairs]
        timed.group.ctx.record(load.IMBALANCE_WAIT, samples=waits, **timed.labels)
