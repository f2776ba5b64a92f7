"""Every fitted number of the forecast. `python -m benchmarks.forecast_fit` prints them again.

Matmuls and links are fitted to the tables of NVIDIA's aiconfigurator (Apache-2.0). The constants
are fitted to runs published with MosaicML's llm-foundry (Apache-2.0), with vTrain (MIT), by
Korthikanti et al. (2022), and with NVIDIA's Megatron Bridge (Apache-2.0).
"""

from typing import NamedTuple

import numpy as np


class MatmulRate(NamedTuple):
    """A chip's matmul speed, for an m by k matrix times a k by n one.

    A small matmul does not reach `flops`. It is costed as if its result had `idle_area` more
    elements, and its k were larger by `idle_depth`.
    """

    flops: float  # per second, for a very large matmul
    idle_area: float  # elements of the result that it takes to fill the chip
    idle_depth: float  # a tile's prologue and epilogue, as extra steps along k
    launch_s: float  # of any kernel

    def arithmetic_s(self, sizes: np.ndarray) -> np.ndarray:
        """Return the arithmetic time of each matmul. `sizes` has rows of batch, m, n and k."""
        batch, m, n, k = sizes.T
        return 2 * (batch * m * n + self.idle_area) * (k + self.idle_depth) / self.flops

    def kernel_s(self, arithmetic_s: np.ndarray, memory_s: np.ndarray) -> np.ndarray:
        """Combine arithmetic and memory time, which overlap least when they are about equal."""
        return self.launch_s + np.hypot(arithmetic_s, memory_s)


class Link(NamedTuple):
    latency_s: float
    bytes_per_s: float  # bus bandwidth


class Constants(NamedTuple):
    """How well one kind of software, eager or fused, uses a GPU."""

    sustained_share_a100: float  # of the burst matmul rate, under the power limit
    sustained_share_h100: float
    sustained_share_blackwell: float
    # The share of the datasheet's bandwidth at which element-wise operators and norms move their
    # traced bytes. It allows for the casts and float32 copies that real mixed precision adds.
    elementwise_share: float
    attention_share_a100: float  # of the peak, over the FLOPs that a fused kernel does
    attention_share_h100: float
    attention_share_blackwell: float
    host_operator_us: float  # for Python and torch to launch one kernel
    host_collective_us: float
    host_routing_us: float  # for each all-to-all, with the experts' loads read back to the host
    overlap_cost: float  # the share of hidden communication by which it slows the compute
    # The share of tensor, expert and pipeline parallelism's communication that is not hidden.
    exposed_share: float


EAGER = "eager"
FUSED = "fused"
EXPERTS = "experts"  # a kind of model with a range of its own, in either software
MATMUL_RATES = {
    "a100": MatmulRate(flops=249e12, idle_area=31_600, idle_depth=88.7, launch_s=5.82e-6),
    "h100": MatmulRate(flops=794e12, idle_area=103_000, idle_depth=0, launch_s=3e-6),
    "b200": MatmulRate(flops=1560e12, idle_area=216_000, idle_depth=0, launch_s=2.65e-6),
    "gb200": MatmulRate(flops=1690e12, idle_area=238_000, idle_depth=0, launch_s=2.52e-6),
}
FLOAT8_RATES = {
    "h100": MatmulRate(flops=1340e12, idle_area=485_000, idle_depth=0, launch_s=5.65e-6),
    "b200": MatmulRate(flops=2630e12, idle_area=844_000, idle_depth=447, launch_s=5.41e-6),
    "gb200": MatmulRate(flops=2870e12, idle_area=933_000, idle_depth=379, launch_s=5.45e-6),
}
# Within an NVLink domain: by chip, collective and number of ranks.
LINKS = {
    "a100": {
        "all_reduce": {2: Link(36.1e-6, 188e9), 4: Link(27e-6, 196e9), 8: Link(34.7e-6, 201e9)},
        "all_gather": {2: Link(21.4e-6, 136e9), 4: Link(25.4e-6, 171e9), 8: Link(24.5e-6, 180e9)},
        "all_to_all": {2: Link(22.1e-6, 152e9), 4: Link(23.9e-6, 181e9), 8: Link(26.1e-6, 187e9)},
    },
    "h100": {
        "all_reduce": {2: Link(13.9e-6, 286e9), 4: Link(16e-6, 325e9), 8: Link(26.4e-6, 399e9)},
        "all_gather": {2: Link(11.4e-6, 228e9), 4: Link(13.6e-6, 284e9), 8: Link(16.2e-6, 308e9)},
        "all_to_all": {2: Link(13.2e-6, 260e9), 4: Link(13.5e-6, 303e9), 8: Link(13.3e-6, 292e9)},
    },
    "b200": {
        "all_reduce": {2: Link(15.2e-6, 501e9), 4: Link(20.8e-6, 579e9), 8: Link(31.4e-6, 602e9)},
        "all_gather": {2: Link(13.9e-6, 418e9), 4: Link(16.7e-6, 528e9), 8: Link(21.6e-6, 558e9)},
        "all_to_all": {2: Link(15.4e-6, 323e9), 4: Link(16.9e-6, 472e9), 8: Link(18.8e-6, 524e9)},
    },
    "gb200": {
        "all_reduce": {2: Link(15.6e-6, 500e9), 4: Link(21.8e-6, 578e9)},
        "all_gather": {2: Link(14.2e-6, 418e9), 4: Link(17e-6, 526e9)},
        "all_to_all": {2: Link(16.1e-6, 325e9), 4: Link(16.5e-6, 471e9)},
    },
}
# No published run has eager software on Blackwell or with experts, or fused software on an A100.
# So eager Blackwell takes the H100's constants, eager experts take the fused `host_routing_us`,
# and the fused A100's constants are prior guesses.
SOFTWARE = {
    EAGER: Constants(
        sustained_share_a100=0.998,
        sustained_share_h100=0.764,
        sustained_share_blackwell=0.764,
        elementwise_share=0.465,
        attention_share_a100=0.306,
        attention_share_h100=0.179,
        attention_share_blackwell=0.179,
        host_operator_us=42.6,
        host_collective_us=31.6,
        host_routing_us=1870,
        overlap_cost=0.499,
        exposed_share=1,
    ),
    FUSED: Constants(
        sustained_share_a100=0.95,
        sustained_share_h100=0.9,
        sustained_share_blackwell=0.877,
        elementwise_share=0.8,
        attention_share_a100=0.55,
        attention_share_h100=0.634,
        attention_share_blackwell=0.606,
        host_operator_us=20,
        host_collective_us=100,
        host_routing_us=1870,
        overlap_cost=0.05,
        exposed_share=0.259,
    ),
}
# Measured over forecast step time: about 90% of the published runs lie within, when left out of the
# fit. The fused runs have only two dense models, so that range is wider than their errors.
# time_range.py widens these for each layout.
TIME_RANGES = {EAGER: (0.87, 1.45), FUSED: (0.8, 1.35), EXPERTS: (0.68, 1.69)}
