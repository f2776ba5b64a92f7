"""How often the compare names a sharding fault first, and whether healthy splits raise an alarm."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn

import torchrig
from benchmarks import mixed_batches, shards, split_tokens


def on_ranks(ranks: int, function: Callable[..., object], *args: Any) -> None:
    """Call `function` in that many processes, which meet over loopback."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        torch.multiprocessing.spawn(_run_rank, (ranks, store, function, args), ranks)


def _run_rank(
    rank: int, ranks: int, store: Path, function: Callable[..., object], args: Any
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    function(*args)
    dist.destroy_process_group()


def print_once(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


@dataclass(frozen=True)
class Trial:
    kind: str
    reference: nn.Module
    candidate: nn.Module
    inputs: Any
    site: str | None = None  # the module at fault, if any
    batch: Any = "own"


def split_weights(seed: int) -> Iterator[Trial]:
    for fault in shards.FAULTS:
        yield Trial(fault, *shards.plant(fault, seed))
    for name, split in shards.HEALTHY.items():
        reference, tokens = shards.subject(seed, dropout=0.1 * (seed % 2))
        yield Trial(name, reference, split(reference), tokens)


def hidden_faults(seed: int) -> Iterator[Trial]:
    for make in (shards.behind_a_zero_gate, shards.under_a_policy):
        yield Trial(make.__name__, *make(True, seed))
        yield Trial(make.__name__, *make(False, seed)[:3])


def mixing_of_batches(seed: int) -> Iterator[Trial]:
    inputs = mixed_batches.own_batch(seed, is_unequal=bool(seed % 2))
    for fault in (*mixed_batches.FAULTS, None):
        reference, candidate, site = mixed_batches.plant(fault, seed)
        yield Trial(fault or "joined batch", reference, candidate, inputs, site, "joined")


def tokens_and_experts(seed: int) -> Iterator[Trial]:
    for kind, is_faulty in itertools.product(split_tokens.FAULTS, (True, False)):
        yield Trial(kind, *split_tokens.plant(kind, seed, is_faulty))


FAMILIES = {
    "split": split_weights,
    "hidden": hidden_faults,
    "mixing": mixing_of_batches,
    "tokens": tokens_and_experts,
}


def count(families: list[str], seeds: list[int]) -> None:
    """Run on every rank, and print the score of each family in each precision."""
    for family, autocast in itertools.product(families, (None, torch.bfloat16)):
        faulty = named_first = named_innocent = healthy = alarms = 0
        for seed in seeds:
            for trial in FAMILIES[family](seed):
                diagnosis = torchrig.compare(
                    trial.reference,
                    trial.candidate,
                    trial.inputs,
                    autocast=autocast,
                    batch=trial.batch,
                )
                if trial.site is None:
                    healthy += 1
                    if not (diagnosis.ok and diagnosis.complete):
                        alarms += 1
                        print_once(f"  healthy {trial.kind}, seed {seed}: {diagnosis}")
                    continue
                faulty += 1
                named_first += diagnosis.culprits[:1] == [trial.site]
                named_innocent += bool(set(diagnosis.culprits) - {trial.site})
                if diagnosis.culprits != [trial.site]:
                    print_once(
                        f"  {trial.kind} in {trial.site}, seed {seed}: named {diagnosis.culprits}"
                    )
        print_once(
            f"{family}, {dist.get_world_size()} ranks, {autocast or torch.float32}: named first"
            f" {named_first}/{faulty}, named an innocent module {named_innocent}/{faulty}, healthy"
            f" splits with an alarm or an unchecked call {alarms}/{healthy}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    args = parser.parse_args()
    for ranks in args.ranks:
        on_ranks(ranks, count, args.families, args.seeds)


if __name__ == "__main__":
    main()
