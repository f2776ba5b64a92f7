"""The ways to spread a training step over GPUs, and which of them are possible."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any, NamedTuple

from torchrig.core.errors import RigError, nearest

SHARDINGS = ("none", "zero1", "zero2", "fsdp")
CHECKPOINTINGS = ("none", "attention", "full")
BALANCES = ("cost", "blocks")
_CHOICES = {"sharding": SHARDINGS, "checkpointing": CHECKPOINTINGS, "balance": BALANCES}
_MOST_STAGES_PER_RANK = 4  # in a search
# The rarely used fields of a layout, with their defaults.
_RARE_DEFAULTS = {
    "sequence_parallel": False,
    "stages_per_rank": 1,
    "ep": 1,
    "cp": 1,
    "balance": "cost",
    "offload": 0,
}


class ReplicaGroup(NamedTuple):
    """The number of ranks that hold the same weights, and the distance between those ranks."""

    ranks: int
    stride: int


class Replicas(NamedTuple):
    dense: ReplicaGroup  # for all weights but the experts
    experts: ReplicaGroup


@dataclass(frozen=True)
class ParallelLayout:
    """One way to run a step, with its data, tensor, pipeline, expert and context parallelism."""

    dp: int
    tp: int = 1
    pp: int = 1
    micro_batch: int = 1
    sharding: str = "none"
    checkpointing: str = "none"
    sequence_parallel: bool = False
    stages_per_rank: int = 1  # more than one is the interleaved schedule
    ep: int = 1  # divides the ranks of a stage again, for the experts
    cp: int = 1
    balance: str = "cost"  # what a pipeline's stages have equal shares of
    offload: float = 0  # the share of the blocks' saved activations that waits in the host's memory

    @property
    def gpus(self) -> int:
        return self.pp * self.ranks_per_stage

    @property
    def stages(self) -> int:
        return self.pp * self.stages_per_rank

    @property
    def ranks_per_stage(self) -> int:
        return self.dp * self.tp * self.cp

    @property
    def replicas(self) -> Replicas:
        """The ranks that share each kind of weight. Tensor parallelism does not split experts."""
        return Replicas(
            dense=ReplicaGroup(self.dp * self.cp, stride=self.tp),
            experts=ReplicaGroup(self.ranks_per_stage // self.ep, stride=self.ep),
        )

    @property
    def shards_optimizer(self) -> bool:
        return self.sharding != "none"

    @property
    def shards_gradients(self) -> bool:
        return self.sharding in ("zero2", "fsdp")

    @property
    def shards_weights(self) -> bool:
        return self.sharding == "fsdp"

    def as_dict(self) -> dict[str, Any]:
        """Return the fields, leaving out the rarely used ones if they have their defaults."""
        values = asdict(self)
        for key, default in _RARE_DEFAULTS.items():
            if values[key] == default:
                del values[key]
        return values

    def __str__(self) -> str:
        words = [f"dp {self.dp}, tp {self.tp}, pp {self.pp}"]
        if self.ep > 1:
            words.append(f"ep {self.ep}")
        if self.cp > 1:
            words.append(f"cp {self.cp}")
        words.append(f"micro-batch {self.micro_batch}")
        if self.sharding != "none":
            words.append(self.sharding)
        if self.checkpointing != "none":
            words.append(f"{self.checkpointing} checkpointing")
        if self.sequence_parallel:
            words.append("sequence parallel")
        if self.stages_per_rank > 1:
            words.append(f"{self.stages_per_rank} stages a rank")
        if self.pp > 1 and self.balance == "blocks":
            words.append("equal blocks a stage")
        if self.offload:
            words.append(f"{self.offload:.0%} offloaded")
        return ", ".join(words)


@dataclass(frozen=True)
class LayoutConstraints:
    """What a layout must match: the GPUs, the global batch and the model's repeated blocks."""

    gpus: int
    batch: int
    blocks: int

    def micro_batches(self, layout: ParallelLayout) -> int:
        return self.batch // (layout.dp * layout.micro_batch)

    def why_invalid(self, layout: ParallelLayout) -> str | None:
        """Return the reason why `layout` is impossible, or None if it is valid."""
        if layout.gpus != self.gpus:
            axes = "dp x tp x pp x cp" if layout.cp > 1 else "dp x tp x pp"
            return f"{axes} is {layout.gpus}, and there are {self.gpus} GPUs"
        if layout.ranks_per_stage % layout.ep:
            return f"ep must divide dp x tp x cp, which is {layout.ranks_per_stage}"
        if self.batch % (layout.dp * layout.micro_batch):
            return f"the batch of {self.batch} does not divide by dp x micro_batch"

        stages = layout.stages
        if stages > max(1, self.blocks):
            return f"{stages} stages need as many repeated blocks, and the model has {self.blocks}"
        if layout.checkpointing != "none" and not self.blocks:
            return "the model has no repeated blocks to recompute"
        if layout.offload and not self.blocks:
            return "the model has no repeated blocks to offload"
        if layout.sequence_parallel and layout.tp == 1:
            return "sequence parallelism needs tp above 1"
        is_interleaved = layout.stages_per_rank > 1
        if is_interleaved and (layout.pp == 1 or self.micro_batches(layout) % layout.pp):
            return "an interleaved schedule needs pp above 1, and a multiple of pp as micro-batches"
        return None


def parse_layout(
    settings: Any, constraints: LayoutConstraints, *, is_fused: bool = False
) -> ParallelLayout:
    """Check a user's layout. If `dp` is left out, it takes the remaining GPUs.

    With `software: fused`, a layout with tensor parallelism has sequence parallelism by default.
    """
    if not isinstance(settings, Mapping):
        raise RigError(f"A layout is a mapping such as {{dp: 4, tp: 2}}, not {settings!r}.")
    keys = [field.name for field in fields(ParallelLayout)]
    values = {}
    for key, value in settings.items():
        if key not in keys:
            raise RigError(f"A layout has no key {key!r}. {nearest(str(key), keys)}")
        values[key] = _parse_setting(key, value)

    gpus_per_replica = math.prod(values.get(axis, 1) for axis in ("tp", "pp", "cp"))
    values.setdefault("dp", max(1, constraints.gpus // gpus_per_replica))
    values.setdefault("sequence_parallel", is_fused and values.get("tp", 1) > 1)
    layout = ParallelLayout(**values)

    reason = constraints.why_invalid(layout)
    if reason:
        raise RigError(f"The layout ({layout}) is impossible: {reason}.")
    return layout


def _parse_setting(key: str, value: Any) -> Any:
    if key in _CHOICES:
        choices = _CHOICES[key]
        word = str(value).strip().lower().replace("zero3", "fsdp")
        if word not in choices:
            raise RigError(f"A layout's {key} cannot be {value!r}. {nearest(word, choices)}")
        return word
    if key == "sequence_parallel":
        if not isinstance(value, bool):
            raise RigError(f"A layout's {key} is true or false, not {value!r}.")
        return value
    if key == "offload":
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise RigError(
                f"A layout's offload is a share of the activations, from 0 to below 1, such as 0.5."
                f" It cannot be {value!r}."
            )
        return float(value)
    return whole_number(f"A layout's {key}", value)


def whole_number(name: str, value: Any) -> int:
    """Return `value` as an int, or refuse it under `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise RigError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class SearchSpace:
    """What a search may choose from, for one model on one machine."""

    tp: list[int]
    ep: list[int]
    cp: list[int]
    checkpointings: list[str]
    is_fused: bool  # it then always has sequence parallelism with tensor parallelism


def candidates(constraints: LayoutConstraints, space: SearchSpace) -> Iterator[ParallelLayout]:
    """Yield the valid layouts within `space`, except ZeRO-2 and FSDP combined with a pipeline.

    Layouts that differ only in their micro-batch come in the order of its size.
    """
    gpus = constraints.gpus
    for tp, pp, cp, ep in itertools.product(space.tp, _divisors(gpus), space.cp, space.ep):
        dp, left_over = divmod(gpus, tp * pp * cp)
        if left_over or constraints.batch % dp or (dp * tp * cp) % ep:
            continue

        options = itertools.product(
            _micro_batches_to_try(constraints.batch // dp),
            _shardings_to_try(replicas=dp * cp, pp=pp),
            space.checkpointings,
            [tp > 1] if space.is_fused else [False, True],  # sequence parallelism
            _stages_per_rank_to_try(constraints.blocks, pp, is_fused=space.is_fused),
        )
        for micro_batch, sharding, checkpointing, sequence_parallel, stages_per_rank in options:
            layout = ParallelLayout(
                dp=dp,
                tp=tp,
                pp=pp,
                micro_batch=micro_batch,
                sharding=sharding,
                checkpointing=checkpointing,
                sequence_parallel=sequence_parallel,
                stages_per_rank=stages_per_rank,
                ep=ep,
                cp=cp,
            )
            if not constraints.why_invalid(layout):
                yield layout


def _micro_batches_to_try(local_batch: int) -> list[int]:
    """Choose among the divisors of a replica's batch: the powers of two, and the three largest."""
    divisors = _divisors(local_batch)
    powers_of_two = [size for size in divisors if size.bit_count() == 1]
    return sorted({*powers_of_two, *divisors[-3:]})


def _shardings_to_try(replicas: int, pp: int) -> tuple[str, ...]:
    if replicas == 1:
        return ("none",)
    return SHARDINGS if pp == 1 else ("none", "zero1")


def _stages_per_rank_to_try(blocks: int, pp: int, *, is_fused: bool) -> list[int]:
    """Choose one stage, and the numbers of interleaved stages that share the blocks evenly."""
    counts = [1]
    for count in range(2, _MOST_STAGES_PER_RANK + 1):
        stages = pp * count
        # Megatron may count the embedding and the head as a block each.
        if blocks % stages == 0 or (is_fused and (blocks + 2) % stages == 0):
            counts.append(count)
    return counts


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
