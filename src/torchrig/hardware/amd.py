"""What Linux says about the AMD GPUs that ROCm could use, with no torch and no ROCm tools."""

import os
from dataclasses import dataclass
from pathlib import Path

from torchrig.core.files import read_text

DEV = Path("/dev")
SYS = Path("/sys")
DRIVER = "amdgpu"
# The Instinct and discrete Radeon GPUs that torch's ROCm builds support. The driver also lists a
# laptop's integrated graphics and older cards, on which a study should fall back to the CPU.
_SUPPORTED_INSTINCT = ("gfx908", "gfx90a", "gfx94", "gfx95")
_SUPPORTED_RADEON = ("gfx1030", "gfx1100", "gfx1101", "gfx1200", "gfx1201")


@dataclass(frozen=True)
class AmdGpu:
    name: str
    architecture: str
    uuid: str
    render_node: Path

    @property
    def is_supported(self) -> bool:
        return self.architecture.startswith(_SUPPORTED_INSTINCT + _SUPPORTED_RADEON)


def gpus() -> list[AmdGpu]:
    """List the GPUs in ROCm's order. The kernel hides those that a cgroup keeps from us."""
    nodes = (SYS / "class/kfd/kfd/topology/nodes").glob("[0-9]*")
    all_gpus = []
    for node in sorted(nodes, key=lambda node: int(node.name)):
        properties = _read_properties(node / "properties")
        if not properties.get("simd_count"):  # this node is a CPU
            continue
        architecture = _architecture_name(properties.get("gfx_target_version", 0))
        render_node = f"renderD{properties.get('drm_render_minor')}"
        product_name = read_text(SYS / "class/drm" / render_node / "device/product_name")
        gpu = AmdGpu(
            name=product_name or f"AMD {architecture}",
            architecture=architecture,
            uuid=f"GPU-{properties.get('unique_id', 0):016x}",
            render_node=DEV / "dri" / render_node,
        )
        all_gpus.append(gpu)
    return all_gpus


def _read_properties(path: Path) -> dict[str, int]:
    properties = {}
    for line in read_text(path).splitlines():
        key, _, value = line.partition(" ")
        if value.isdigit():
            properties[key] = int(value)
    return properties


def _architecture_name(version: int) -> str:
    """Turn the kernel's number for an architecture into its name: 90010 is gfx90a."""
    major = version // 10000
    minor = version // 100 % 100
    stepping = version % 100
    return f"gfx{major}{minor:x}{stepping:x}"


def selected_gpus() -> list[AmdGpu]:
    """List the supported GPUs that ROCR_VISIBLE_DEVICES and then HIP_VISIBLE_DEVICES select."""
    hip_selection = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    visible = _apply_selection(gpus(), os.environ.get("ROCR_VISIBLE_DEVICES"))
    visible = _apply_selection(visible, hip_selection)
    return [gpu for gpu in visible if gpu.is_supported]


def _apply_selection(available: list[AmdGpu], selection: str | None) -> list[AmdGpu]:
    """Return the GPUs that `selection`, a list of indices or UUIDs, selects.

    An empty selection or -1 hides all GPUs. One that names no existing GPU leaves all visible.
    """
    if selection is None:
        return available
    words = [word.strip() for word in selection.split(",")]
    if words[0] in ("", "-1"):
        return []

    by_word = {}
    for index, gpu in enumerate(available):
        by_word[str(index)] = gpu
        by_word[gpu.uuid] = gpu
    return [by_word[word] for word in words if word in by_word] or available


def driver() -> str:
    """Return the driver's name, with its version if it is not the kernel's own."""
    return f"{DRIVER} {read_text(SYS / 'module/amdgpu/version')}".strip()


def why_unusable(*, is_rocm_build: bool) -> str:
    """Say why torch finds no AMD GPU, and what to do about it."""
    if not is_rocm_build:
        return "it is not a ROCm build. Install one from pytorch.org, and use `runtime: host`."
    for path in (DEV / "kfd", *(gpu.render_node for gpu in selected_gpus())):
        if not path.exists():
            return f"there is no {path}. A container needs `--device=/dev/kfd --device=/dev/dri`."
        if not os.access(path, os.R_OK | os.W_OK):
            return (
                f"you may not open {path}. Join its group, `render` or `video`, and log in again."
            )
    return (
        "its ROCm does not suit this GPU or driver, HIP_VISIBLE_DEVICES or ROCR_VISIBLE_DEVICES"
        " names no GPU, or the container was not given /dev/kfd and /dev/dri in `run_args`."
    )
