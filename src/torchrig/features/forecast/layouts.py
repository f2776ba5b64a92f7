"""The ways to spread a training step over GPUs, and which of them are possible."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple

from torchrig.core.errors import RigError, nearest

SHARDINGS = ("none", "zero1", "zero2", "fsdp")
CHECKPOINTINGS = ("none", "attention", "full")
_MOST_STAGES_PER_RANK = 4  # in a search
_RARE = {"sequence_parallel": False, "stages_per_rank": 1, "ep": 1, "cp": 1}


class Replicas(NamedTuple):
    """The ranks that hold the same weights, and the distance between them."""

    ranks: int
    stride: int


@dataclass(frozen=True)
class ParallelLayout:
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

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def replicas(self) -> tuple[Replicas, Replicas]:
        """Of the other weights, and of the experts, which tensor parallelism does not split."""
        of_experts = Replicas(self.dp * self.tp * self.cp // self.ep, self.ep)
        return Replicas(self.dp * self.cp, self.tp), of_experts

    def as_dict(self) -> dict[str, Any]:
        """Return the fields, leaving out the last four if they have their defaults."""
        return {key: value for key, value in asdict(self).items() if _RARE.get(key) != value}

    def __str__(self) -> str:
        words = [f"dp {self.dp}, tp {self.tp}, pp {self.pp}"]
        words += [f"{axis} {size}" for axis, size in (("ep", self.ep), ("cp", self.cp)) if size > 1]
        words.append(f"micro-batch {self.micro_batch}")
        if self.sharding != "none":
            words.append(self.sharding)
        if self.checkpointing != "none":
            words.append(f"{self.checkpointing} checkpointing")
        if self.sequence_parallel:
            words.append("sequence parallel")
        if self.stages_per_rank > 1:
            words.append(f"{self.stages_per_rank} stages a rank")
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
        dp, tp, pp = layout.dp, layout.tp, layout.pp
        stages = pp * layout.stages_per_rank
        if layout.gpus != self.gpus:
            axes = "dp x tp x pp x cp" if layout.cp > 1 else "dp x tp x pp"
            return f"{axes} is {layout.gpus}, and there are {self.gpus} GPUs"
        if dp * tp * layout.cp % layout.ep:
            return f"ep must divide dp x tp x cp, which is {dp * tp * layout.cp}"
        if self.batch % (dp * layout.micro_batch):
            return f"the batch of {self.batch} does not divide by dp x micro_batch"
        if stages > max(1, self.blocks):
            return f"{stages} stages need as many repeated blocks, and the model has {self.blocks}"
        if layout.checkpointing != "none" and not self.blocks:
            return "the model has no repeated blocks to recompute"
        if layout.sequence_parallel and tp == 1:
            return "sequence parallelism needs tp above 1"
        if layout.stages_per_rank > 1 and (pp == 1 or self.micro_batches(layout) % pp):
            return "an interleaved schedule needs pp above 1, and a multiple of pp as micro-batches"
        return None


def parse(given: Any, constraints: LayoutConstraints, *, is_fused: bool = False) -> ParallelLayout:
    """Check a user's layout. If `dp` is left out, it takes the remaining GPUs.

    Fused software has sequence parallelism by default, wherever it has tensor parallelism.
    """
    if not isinstance(given, Mapping):
        raise RigError(f"A layout is a mapping such as {{dp: 4, tp: 2}}, not {given!r}.")
    keys, values = [field.name for field in fields(ParallelLayout)], dict(given)
    for key, value in given.items():
        if key not in keys:
            raise RigError(f"A layout has no key {key!r}. {nearest(str(key), keys)}")
        values[key] = _checked(key, value)
    others = math.prod(values.get(axis, 1) for axis in ("tp", "pp", "cp"))
    values.setdefault("dp", max(1, constraints.gpus // others))
    values.setdefault("sequence_parallel", is_fused and values.get("tp", 1) > 1)
    layout = ParallelLayout(**values)
    if why_invalid := constraints.why_invalid(layout):
        raise RigError(f"The layout ({layout}) is impossible: {why_invalid}.")
    return layout


def _checked(key: str, value: Any) -> Any:
    if choices := {"sharding": SHARDINGS, "checkpointing": CHECKPOINTINGS}.get(key):
        word = str(value).strip().lower().replace("zero3", "fsdp")
        if word not in choices:
            raise RigError(f"A layout's {key} cannot be {value!r}. {nearest(word, choices)}")
        return word
    if key == "sequence_parallel":
        if not isinstance(value, bool):
            raise RigError(f"A layout's {key} is true or false, not {value!r}.")
        return value
    return whole_number(f"A layout's {key}", value)


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise RigError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class Choices:
    """What a search may choose from, for one model on one machine."""

    tp: list[int]
    ep: list[int]
    cp: list[int]
    checkpointings: list[str]
    is_fused: bool  # it then always has sequence parallelism with tensor parallelism


def candidates(constraints: LayoutConstraints, choices: Choices) -> Iterator[ParallelLayout]:
    """Yield every valid layout, except ZeRO-2 and FSDP combined with a pipeline."""
    gpus, blocks = constraints.gpus, constraints.blocks
    for tp, pp, cp, ep in itertools.product(choices.tp, _divisors(gpus), choices.cp, choices.ep):
        dp = gpus // (tp * pp * cp)
        if dp * tp * pp * cp != gpus or constraints.batch % dp or dp * tp * cp % ep:
            continue
        shardings = SHARDINGS if pp == 1 else SHARDINGS[:2]
        # Megatron may count the embedding and the head as a block each.
        sizes = (blocks, blocks + 2) if choices.is_fused else (blocks,)
        stages = range(2, _MOST_STAGES_PER_RANK + 1)
        even = [v for v in stages if any(size % (pp * v) == 0 for size in sizes)]
        for options in itertools.product(
            _micro_batches(constraints.batch // dp),
            shardings if dp * cp > 1 else ["none"],
            choices.checkpointings,
            [tp > 1] if choices.is_fused else [False, True],
            (1, *even),
        ):
            layout = replace(ParallelLayout(dp, tp, pp, *options), ep=ep, cp=cp)
            if not constraints.why_invalid(layout):
                yield layout


def _micro_batches(share: int) -> list[int]:
    """Choose the micro-batch sizes to try: powers of two, and the three largest divisors."""
    every = _divisors(share)
    return sorted({size for size in every if size.bit_count() == 1} | set(every[-3:]))


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]
