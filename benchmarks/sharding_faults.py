"""How often the compare names a sharding fault first, and whether healthy splits raise an alarm."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

import torchrig
from benchmarks import shards


def on_ranks(ranks: int, function: Callable[..., object], *args: Any) -> None:
    """Call `function` in that many processes, which meet over loopback."""
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        torch.multiprocessing.spawn(_rank, (ranks, store, function, args), ranks)


def _rank(rank: int, ranks: int, store: Path, function: Callable[..., object], args: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=ranks)
    function(*args)
    dist.destroy_process_group()


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def count(seeds: list[int]) -> None:
    for autocast in (None, torch.bfloat16):
        named = innocent = alarms = 0
        for fault, seed in itertools.product(shards.FAULTS, seeds):
            reference, candidate, tokens, site = shards.plant(fault, seed)
            found = torchrig.compare(reference, candidate, tokens, autocast=autocast)
            named += found.culprits[:1] == [site]
            innocent += bool(set(found.culprits) - {site})
            if found.culprits != [site]:
                say(f"  {fault} in {site}, seed {seed}: named {found.culprits}")
        for (name, split), seed in itertools.product(shards.HEALTHY.items(), seeds):
            reference, tokens = shards.subject(seed, dropout=0.1 * (seed % 2))
            found = torchrig.compare(reference, split(reference), tokens, autocast=autocast)
            if not (found.ok and found.complete):
                alarms += 1
                say(f"  healthy {name}, seed {seed}: {found}")
        runs, healthy = len(shards.FAULTS) * len(seeds), len(shards.HEALTHY) * len(seeds)
        say(
            f"{dist.get_world_size()} ranks, {autocast or torch.float32}: named first"
            f" {named}/{runs}, named an innocent module {innocent}/{runs}, healthy splits with an"
            f" alarm or an unchecked call {alarms}/{healthy}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    args = parser.parse_args()
    for ranks in args.ranks:
        on_ranks(ranks, count, args.seeds)


if __name__ == "__main__":
    main()
