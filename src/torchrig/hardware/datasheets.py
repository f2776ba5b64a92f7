"""Published peaks, for GPUs whose name identifies them exactly.

Rates are dense (no sparsity), in TFLOP/s, and bandwidth is in TB/s. float64 is the Tensor Core
rate, which matmul uses, and half precision accumulates in float32, as torch's does.
A wrong denominator is worse than none, so nothing is matched loosely.
"""

_V100_SXM = {"float64": 7.8, "float32": 15.7, "float16": 125}
_A100 = {
    "float64": 19.5,
    "float32": 19.5,
    "tf32": 156,
    "float16": 312,
    "bfloat16": 312,
    "int8": 624,
}
_H100_SXM = {
    "float64": 67,
    "float32": 67,
    "tf32": 494.7,
    "float16": 989.4,
    "bfloat16": 989.4,
    "int8": 1978.9,
    "float8": 1978.9,
}
_H100_PCIE = {
    "float64": 51.2,
    "float32": 51.2,
    "tf32": 378,
    "float16": 756,
    "bfloat16": 756,
    "int8": 1513,
    "float8": 1513,
}
_H100_NVL = {
    "float64": 60,
    "float32": 60,
    "tf32": 417.5,
    "float16": 835.5,
    "bfloat16": 835.5,
    "int8": 1670.5,
    "float8": 1670.5,
}
_A10G = {"float32": 35.0, "tf32": 35, "float16": 70, "bfloat16": 70}
_RTX_3090 = {"float32": 35.6, "tf32": 35.6, "float16": 71.2, "bfloat16": 71.2, "int8": 284.7}
_RTX_4090 = {"float32": 82.6, "tf32": 82.6, "float16": 165.2, "bfloat16": 165.2, "int8": 660.6}
_L4 = {"float32": 30.3, "tf32": 60, "float16": 121, "bfloat16": 121, "int8": 242, "float8": 242}
_L40S = {"float32": 91.6, "tf32": 183, "float16": 362, "bfloat16": 362, "int8": 733, "float8": 733}
_B200 = {
    "float64": 37.0,
    "float32": 75,
    "tf32": 1125,
    "float16": 2250,
    "bfloat16": 2250,
    "int8": 4500,
    "float8": 4500,
}
_GB200 = {  # one of the superchip's two GPUs
    "float64": 40.0,
    "float32": 80,
    "tf32": 1250,
    "float16": 2500,
    "bfloat16": 2500,
    "int8": 5000,
    "float8": 5000,
}
# float8 is left out: cuBLAS has block-scaled kernels that run far above the published 419.
_RTX_5090 = {"float32": 104.8, "tf32": 104.8, "float16": 209.5, "bfloat16": 209.5, "int8": 838}
_MI300X = {
    "float64": 163.4,
    "float32": 163.4,
    "tf32": 653.7,
    "float16": 1307.4,
    "bfloat16": 1307.4,
    "int8": 2614.9,
    "float8": 2614.9,
}


def _rtx_pro_6000(half: float) -> dict[str, float]:
    """Return an edition's rates from its half-precision one. They differ only in their clocks."""
    shares = {"float32": 0.25, "tf32": 0.5, "float16": 1, "bfloat16": 1, "int8": 2, "float8": 2}
    return {dtype: share * half for dtype, share in shares.items()}


# Each GPU's rates and its memory bandwidth, by the name that its driver reports.
_SHEETS: dict[str, tuple[dict[str, float], float]] = {
    "Tesla V100-SXM2-16GB": (_V100_SXM, 0.9),
    "Tesla V100-SXM2-32GB": (_V100_SXM, 0.9),
    "Tesla T4": ({"float32": 8.1, "float16": 65, "int8": 130}, 0.32),
    "NVIDIA A100-SXM4-40GB": (_A100, 1.555),
    "NVIDIA A100-PCIE-40GB": (_A100, 1.555),
    "NVIDIA A100-SXM4-80GB": (_A100, 2.039),
    "NVIDIA A100 80GB PCIe": (_A100, 1.935),
    "NVIDIA A10G": (_A10G, 0.6),
    "NVIDIA L4": (_L4, 0.3),
    "NVIDIA L40S": (_L40S, 0.864),
    "NVIDIA H100 80GB HBM3": (_H100_SXM, 3.35),
    "NVIDIA H100 PCIe": (_H100_PCIE, 2.0),
    "NVIDIA H100 NVL": (_H100_NVL, 3.9),
    "NVIDIA H200": (_H100_SXM, 4.8),
    "NVIDIA GeForce RTX 3090": (_RTX_3090, 0.936),
    "NVIDIA GeForce RTX 4090": (_RTX_4090, 1.008),
    # The 120GB and 480GB in these names is the CPU's memory. Both GPUs have 96 GB of HBM3.
    "NVIDIA GH200 120GB": (_H100_SXM, 4.0),
    "NVIDIA GH200 480GB": (_H100_SXM, 4.0),
    "NVIDIA GH200 144G HBM3e": (_H100_SXM, 4.9),
    "NVIDIA B200": (_B200, 8.0),
    "NVIDIA GB200": (_GB200, 8.0),
    "NVIDIA GeForce RTX 5090": (_RTX_5090, 1.792),
    "NVIDIA RTX PRO 6000 Blackwell Workstation Edition": (_rtx_pro_6000(503.8), 1.792),
    "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition": (_rtx_pro_6000(438.9), 1.792),
    # NVIDIA gives no dense half-precision rate for this one. It is four times the float32 rate.
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": (_rtx_pro_6000(480), 1.597),
    "AMD Instinct MI300X": (_MI300X, 5.3),
    "AMD Instinct MI300X OAM": (_MI300X, 5.3),
    "AMD Instinct MI300X VF": (_MI300X, 5.3),  # in a virtual machine
}
# An RTX card's rates are for its rated boost clock, and a cool or factory-tuned one runs faster.
_RTX_HEADROOM = 1.25
_MI300X_COMPUTE_UNITS = 304


def name_of(reported: str, compute_units: object) -> str:
    """Return the name to look a GPU up by.

    A partition of an MI300X reports the whole GPU's name. It gets another, which has no datasheet.
    """
    has_fewer_units = isinstance(compute_units, int) and 0 < compute_units < _MI300X_COMPUTE_UNITS
    if "MI300X" in reported and has_fewer_units:
        return f"{reported} (a partition with {compute_units} compute units)"
    return reported


def peak_gflops(gpu: str, dtype: str) -> float | None:
    if gpu not in _SHEETS:
        return None
    tflops, _ = _SHEETS[gpu]
    return 1e3 * tflops[dtype] if dtype in tflops else None


def peak_gb_per_s(gpu: str) -> float | None:
    if gpu not in _SHEETS:
        return None
    _, tb_per_s = _SHEETS[gpu]
    return 1e3 * tb_per_s


def headroom(gpu: str) -> float:
    """Return the largest factor by which a real rate can exceed the published one."""
    return _RTX_HEADROOM if "RTX" in gpu else 1.0
