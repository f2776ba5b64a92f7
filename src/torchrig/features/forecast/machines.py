"""What a forecast needs to know of a machine, and the GPUs that are built in."""

import re
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from torchrig.core.errors import RigError, nearest
from torchrig.core.metrics import DATASHEET
from torchrig.features.forecast import fitted
from torchrig.features.forecast.fitted import EAGER, Constants, MatmulRate
from torchrig.features.forecast.network import Network
from torchrig.hardware import datasheets


class _BuiltInGpu(NamedTuple):
    name: str  # as in the datasheets
    chip: str  # whose kernels and links were measured
    memory_mib: int  # that CUDA can allocate
    node_gbps: float = 3200.0
    per_node: int = 8
    domain: int | None = None  # the GPUs that NVLink joins, where those are more than a node's
    host_gb_per_s: float = 64  # to the host's memory, in each direction: PCIe 5.0 x16


GPUS = {
    "a100-40gb": _BuiltInGpu(
        "NVIDIA A100-SXM4-40GB", "a100", 40_339, node_gbps=1600.0, host_gb_per_s=32
    ),
    "a100-80gb": _BuiltInGpu(
        "NVIDIA A100-SXM4-80GB", "a100", 81_050, node_gbps=1600.0, host_gb_per_s=32
    ),
    "h100-80gb": _BuiltInGpu("NVIDIA H100 80GB HBM3", "h100", 81_008),
    "h200": _BuiltInGpu("NVIDIA H200", "h100", 143_166),
    # nvidia-smi shows 183,359 and 189,471 MiB, of which the driver keeps some.
    "b200": _BuiltInGpu("NVIDIA B200", "b200", 182_600),
    # Two GPUs share the 450 GB/s of one Grace CPU's NVLink-C2C.
    "gb200": _BuiltInGpu(
        "NVIDIA GB200", "gb200", 188_400, node_gbps=1600.0, per_node=4, domain=72, host_gb_per_s=225
    ),
}
_GENERATIONS = {"a100": "a100", "h100": "h100", "b200": "blackwell", "gb200": "blackwell"}
BANDWIDTH_SHARE = 0.8  # of the datasheet's, which a good streaming kernel reaches
HOST_BYTES = 200 * 2**30  # of the host's memory that one GPU's offloaded activations may take


@dataclass(frozen=True)
class Machine:
    """One device's memory and rates, its network, and the kind of software that runs on it."""

    name: str
    is_gpu: bool
    memory_bytes: float
    peak_flops: float  # the denominator of MFU
    peak: str  # its source and dtype
    burst_matmul: MatmulRate  # in a short benchmark, before the power limit slows the clock
    burst_float8: MatmulRate | None
    bytes_per_s: float  # of a good streaming kernel
    network: Network
    generation: str | None = None  # None for one from records, which takes the mean of them all
    host_bytes_per_s: float | None = None  # of copies to or from the host's memory
    warning: str | None = None  # from the records, if they were disturbed
    software: str = EAGER
    constants: Constants = fitted.SOFTWARE[EAGER]

    def running(self, software: str, constants: Constants | None = None) -> "Machine":
        """Return this machine with `software`, and by default with that software's constants.

        A CPU stays as it is. It has one kind of software, whose constants are not fitted.
        """
        if not self.is_gpu:
            return self
        return replace(self, software=software, constants=constants or fitted.SOFTWARE[software])

    def sustained_matmul(self, *, float8: bool = False) -> MatmulRate:
        """Return the matmul rate in a long training run."""
        burst = self.burst_float8 if float8 and self.burst_float8 else self.burst_matmul
        return burst._replace(flops=self._fitted_share("sustained") * burst.flops)

    @property
    def attention_flops(self) -> float:
        """The FLOPs per second of fused attention."""
        return self._fitted_share("attention") * self.peak_flops

    @property
    def elementwise_bytes_per_s(self) -> float:
        """The bandwidth of element-wise operators.

        Their fitted share is of the datasheet's bandwidth, which is `bytes_per_s` divided by
        BANDWIDTH_SHARE.
        """
        return self.constants.elementwise_share / BANDWIDTH_SHARE * self.bytes_per_s

    def _fitted_share(self, kind: str) -> float:
        """Return the constant `{kind}_share_{generation}`, or with no generation the mean."""
        generations = [self.generation] if self.generation else set(_GENERATIONS.values())
        return fmean(getattr(self.constants, f"{kind}_share_{name}") for name in generations)


def built_in(
    gpu: str, per_node: int | None, node_gbps: float | None, domain: int | None = None
) -> Machine:
    """Describe a built-in GPU. The other arguments replace those of its usual cluster."""
    key = re.sub(r"[ _]+", "-", str(gpu).strip().lower())
    if key not in GPUS:
        family = [name for name in GPUS if name.startswith(f"{key}-")]
        hint = f"Did you mean {' or '.join(map(repr, family))}?" if family else nearest(key, GPUS)
        raise RigError(
            f"There is no built-in GPU {gpu!r}. {hint} For any other, give its "
            "`precision` and `collectives` results as `records`."
        )

    spec = GPUS[key]
    per_node = per_node or spec.per_node
    domain = domain or max(spec.domain or 0, per_node)
    return Machine(
        name=spec.name,
        is_gpu=True,
        memory_bytes=spec.memory_mib * 2**20,
        peak_flops=1e9 * (datasheets.peak_gflops(spec.name, "bfloat16") or 0),
        peak=f"{DATASHEET} bfloat16",
        burst_matmul=fitted.MATMUL_RATES[spec.chip],
        burst_float8=fitted.FLOAT8_RATES.get(spec.chip),
        bytes_per_s=BANDWIDTH_SHARE * 1e9 * (datasheets.peak_gb_per_s(spec.name) or 0),
        network=Network(fitted.LINKS[spec.chip], per_node, domain, node_gbps or spec.node_gbps),
        generation=_GENERATIONS[spec.chip],
        host_bytes_per_s=BANDWIDTH_SHARE * 1e9 * spec.host_gb_per_s,
    )
