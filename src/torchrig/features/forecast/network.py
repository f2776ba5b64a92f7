"""The time of collectives, within an NVLink domain and between domains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from torchrig.core.errors import RigError
from torchrig.features.forecast.fitted import Link

# No published table here crosses nodes, so these are usual figures for NCCL over InfiniBand.
NETWORK_SHARE = 0.85  # of the line rate
NETWORK_HOP_S = 10e-6
Size = np.ndarray | float


@dataclass(frozen=True)
class Network:
    links: Mapping[str, Mapping[int, Link]]  # within a domain, by collective and number of ranks
    per_node: int
    domain: int  # the GPUs that those links join
    node_gbps: float
    # The user's all-reduce between nodes: by their number, the bus bandwidth for each GPU.
    measured: Mapping[int, float] = field(default_factory=dict)

    def is_known_for(self, gpus: int) -> bool:
        return bool(self.links) and (gpus <= self.domain or bool(self.node_gbps or self.measured))

    def collective_s(self, kind: str, size: Size, ranks: int, stride: int) -> np.ndarray:
        """`kind` is all_reduce, or all_gather, which also stands for reduce-scatter.

        `stride` is the distance between the group's ranks. All such groups run at once, and
        share each node's network.
        """
        if ranks == 1 or not np.any(size):
            return np.zeros_like(size, float)
        inside = min(ranks, max(1, self.domain // stride))
        passes, domains = (2 if kind == "all_reduce" else 1), math.ceil(ranks / inside)
        latency_s, rate = self._link(kind, inside)
        if domains > 1:
            rate = min(rate, inside * self._rate_per_gpu(domains))
            latency_s += passes * NETWORK_HOP_S * (domains - 1)
        return np.where(size > 0, latency_s + passes * (ranks - 1) / ranks * size / rate, 0.0)

    def all_to_all_s(self, size: np.ndarray, ranks: int, copies: float) -> np.ndarray:
        """`size` has `copies` rows of each token, which cross to another domain only once."""
        if ranks == 1:
            return np.zeros_like(size)
        inside, domains = min(ranks, self.domain), math.ceil(ranks / self.domain)
        latency_s, rate = self._link(
            "all_to_all" if "all_to_all" in self.links else "all_gather", inside
        )
        seconds = (inside - 1) / inside * size / rate
        if domains > 1:
            reached = (domains - 1) * (1 - (1 - 1 / domains) ** copies)
            crossing_s = size / copies * reached / self._rate_per_gpu(domains)
            seconds = NETWORK_HOP_S + np.maximum(seconds, crossing_s)
        return np.where(size > 0, latency_s + seconds, 0.0)

    def send_s(self, size: Size, *, crosses_domains: bool) -> Size:
        latency_s, rate = self._link("all_gather", 2)
        if crosses_domains:
            latency_s, rate = latency_s + NETWORK_HOP_S, min(rate, self._rate_per_gpu(2))
        return latency_s + size / rate

    def _rate_per_gpu(self, domains: int) -> float:
        """Past the most nodes that were measured, the last rate is taken to hold."""
        if not self.measured:
            return NETWORK_SHARE * self.node_gbps * 1e9 / 8 / self.per_node
        nodes, rates = np.log(sorted(self.measured.items())).T
        return math.exp(np.interp(math.log(domains * self.domain / self.per_node), nodes, rates))

    def _link(self, kind: str, ranks: int) -> Link:
        if not (known := self.links.get(kind)):
            raise RigError(
                f"These records have no {kind} between two such devices, so only one can be"
                " forecast. Run `collectives` on a machine with several."
            )
        return known[min(known, key=lambda measured: abs(measured - ranks))]
