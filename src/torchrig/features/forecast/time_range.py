"""The range around a forecast step time, which widens with what the forecast had to assume.

The forecast's errors on published runs give a low and a high factor for each kind of software,
eager or fused. Those runs had a fast network, and the eager ones had the attention kernels of 2023.
So the high factor multiplies the step time on a slow network, and the low factor multiplies the
step time with today's attention kernels. This file makes those two variants of a machine.
"""

from dataclasses import replace

from torchrig.features.forecast.fitted import FUSED, SOFTWARE
from torchrig.features.forecast.machines import Machine


def with_slow_network(machine: Machine) -> Machine:
    return replace(machine, network=machine.network.slowed())


def with_recent_attention(machine: Machine) -> Machine:
    """Return the machine with the attention kernels of fused software, which torch now ships."""
    recent = SOFTWARE[FUSED]
    constants = machine.constants._replace(
        attention_share_a100=recent.attention_share_a100,
        attention_share_h100=recent.attention_share_h100,
        attention_share_blackwell=recent.attention_share_blackwell,
    )
    return machine.running(machine.software, constants)
