"""The time of collectives, within an NVLink domain and between domains.

A domain is the GPUs that NVLink joins, which are usually those of one node. A message takes a
latency plus its bytes over a bandwidth. Within a domain both are fitted to measurements of NCCL.
Between domains they are assumed, unless the user's records give a bandwidth.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from torchrig.core.bus_bandwidth import bus_factor
from torchrig.core.errors import RigError
from torchrig.features.forecast.fitted import Link

# No published table here crosses nodes, so these are usual figures for NCCL over InfiniBand.
NETWORK_SHARE = 0.85  # of the line rate
NETWORK_HOP_S = 10e-6
# How much slower than assumed a network may be, as when it is oversubscribed or lacks GPUDirect.
SLOW_NETWORK_FACTOR = 10
Size = np.ndarray | float


@dataclass(frozen=True)
class Network:
    links: Mapping[str, Mapping[int, Link]]  # within a domain, by collective and number of ranks
    per_node: int
    domain: int  # the GPUs that those links join
    node_gbps: float
    # The user's all-reduce between nodes: by their number, the bus bandwidth for each GPU.
    measured: Mapping[int, float] = field(default_factory=dict)
    hop_s: float = NETWORK_HOP_S

    def is_known_for(self, gpus: int) -> bool:
        knows_other_domains = bool(self.node_gbps or self.measured)
        return bool(self.links) and (gpus <= self.domain or knows_other_domains)

    def slowed(self) -> "Network":
        """Return the slowest network that is plausible. What was measured stays as it is.

        Past the most nodes that were measured, the rate falls in proportion to their number.
        """
        if not self.measured:
            return replace(
                self,
                node_gbps=self.node_gbps / SLOW_NETWORK_FACTOR,
                hop_s=self.hop_s * SLOW_NETWORK_FACTOR,
            )
        nodes, rate = max(self.measured.items())
        beyond = {nodes * SLOW_NETWORK_FACTOR: rate / SLOW_NETWORK_FACTOR}
        return replace(self, measured={**self.measured, **beyond})

    def collective_s(self, kind: str, size: Size, ranks: int, stride: int) -> np.ndarray:
        """Return the time of a ring collective over `ranks`, on a buffer of `size` bytes.

        `kind` is all_reduce, or all_gather, which also stands for reduce-scatter. `stride` is the
        distance between the group's ranks. All such groups run at once, and share each node's
        network.
        """
        if ranks == 1 or not np.any(size):
            return np.zeros_like(size, float)
        ranks_per_domain = min(ranks, max(1, self.domain // stride))
        domains = math.ceil(ranks / ranks_per_domain)
        latency_s, bandwidth = self._link(kind, ranks_per_domain)

        if domains > 1:
            # The group leaves a domain through the network cards of all its ranks there.
            bandwidth = min(bandwidth, ranks_per_domain * self._network_rate_per_gpu(domains))
            rounds = 2 if kind == "all_reduce" else 1  # a reduce-scatter, and then an all-gather
            latency_s += rounds * self.hop_s * (domains - 1)
        return np.where(size > 0, latency_s + bus_factor(kind, ranks) * size / bandwidth, 0.0)

    def all_to_all_s(self, size: np.ndarray, ranks: int, copies: float) -> np.ndarray:
        """Return the time of an all-to-all in which each rank sends `size` bytes to the experts.

        Those bytes hold `copies` rows for each token, one for each expert that it chose. A token is
        sent to another domain only once, however many of its experts are there.
        """
        if ranks == 1:
            return np.zeros_like(size)
        ranks_per_domain = min(ranks, self.domain)
        domains = math.ceil(ranks / self.domain)
        measured_kind = "all_to_all" if "all_to_all" in self.links else "all_gather"
        latency_s, bandwidth = self._link(measured_kind, ranks_per_domain)
        seconds = bus_factor("all_to_all", ranks_per_domain) * size / bandwidth

        if domains > 1:
            # A token's experts are taken to lie in random domains.
            chance_to_miss_a_domain = (1 - 1 / domains) ** copies
            other_domains_reached = (domains - 1) * (1 - chance_to_miss_a_domain)
            crossing_bytes = size / copies * other_domains_reached
            crossing_s = crossing_bytes / self._network_rate_per_gpu(domains)
            seconds = self.hop_s + np.maximum(seconds, crossing_s)
        return np.where(size > 0, latency_s + seconds, 0.0)

    def send_s(self, size: Size, *, crosses_domains: bool) -> Size:
        """Return the time to send `size` bytes to one rank, at a two-rank all-gather's rate."""
        latency_s, bandwidth = self._link("all_gather", 2)
        if crosses_domains:
            latency_s += self.hop_s
            bandwidth = min(bandwidth, self._network_rate_per_gpu(domains=2))
        return latency_s + size / bandwidth

    def _network_rate_per_gpu(self, domains: int) -> float:
        """Return one GPU's share of its node's network, in bytes per second.

        Measured rates are interpolated on log scales. Past the most nodes that were measured, the
        last rate is taken to hold.
        """
        if not self.measured:
            node_bytes_per_s = NETWORK_SHARE * self.node_gbps * 1e9 / 8
            return node_bytes_per_s / self.per_node
        nodes = domains * self.domain / self.per_node
        log_nodes, log_rates = np.log(sorted(self.measured.items())).T
        return math.exp(np.interp(math.log(nodes), log_nodes, log_rates))

    def _link(self, kind: str, ranks: int) -> Link:
        """Return the link that was measured with the nearest number of ranks."""
        links_by_ranks = self.links.get(kind)
        if not links_by_ranks:
            raise RigError(
                f"These records have no {kind} between two such devices, so only one can be"
                " forecast. Run `collectives` on a machine with several."
            )
        nearest_ranks = min(links_by_ranks, key=lambda measured: abs(measured - ranks))
        return links_by_ranks[nearest_ranks]
