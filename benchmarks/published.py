"""The published runs and tables in ../shared/clusters, in the forecast's terms."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from torchrig.features.forecast.layouts import ParallelLayout
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.models import catalog
from torchrig.models.meta_init import without_weights

FOLDER = Path(__file__).resolve().parents[2] / "shared/clusters"

_LLAMA_3 = {"kv_heads": 8, "vocab": 128256, "tokens": 8192}
QWEN = "Qwen3_30B_a3B"
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "LLAMA3_8B": ("llama", _LLAMA_3 | {"layers": 32, "width": 4096, "heads": 32, "ffn": 14336}),
    "LLAMA3_70B": ("llama", _LLAMA_3 | {"layers": 80, "width": 8192, "heads": 64, "ffn": 28672}),
    QWEN: (
        "moe",
        {"layers": 48, "width": 2048, "heads": 32, "kv_heads": 4, "head_dim": 128, "tokens": 4096}
        | {"experts": 128, "top_k": 8, "expert_ffn": 768, "vocab": 151936},
    ),
}
_GPUS = {"DGX-H100": "h100-80gb", "DGX-B200": "b200", "DGX-GB200": "gb200"}


@dataclass(frozen=True)
class Run:
    model: Any  # a name in MODELS, or a GPT's layers, width, heads, vocab, tokens and attention
    gpu: str
    batch: int
    layout: ParallelLayout
    step_s: float
    precision: str = "mixed"
    release: str = ""

    @property
    def gpus(self) -> int:
        return self.layout.gpus

    @property
    def micro_batches(self) -> int:
        return self.batch // (self.layout.dp * self.layout.micro_batch)


@cache
def traced_model(model: Any) -> TracedModel:
    names = ("layers", "width", "heads", "vocab", "tokens", "attention")
    family, args = MODELS.get(model) or ("gpt", dict(zip(names, model, strict=True)))
    with without_weights():
        work = catalog.load(family, model_args=args)
    return TracedModel(work, torch.bfloat16)


def sets() -> dict[str, list[Run]]:
    return {"llm-foundry": _foundry(), "vTrain": _vtrain(), "Megatron": _megatron()}


def tables() -> pd.DataFrame:
    files = ("gemm_nccl.csv", "gemm_nccl_fp8_blackwell.csv")
    return pd.concat([pd.read_csv(FOLDER / file) for file in files])


def bridge() -> list[Run]:
    """Megatron Bridge's float8 runs, the newest first."""
    runs = []
    for row in pd.read_csv(FOLDER / "megatron_bridge.csv", dtype={"release": str}).to_dict(
        "records"
    ):
        tp, pp, cp, gpus, batch = (row[key] for key in ("tp", "pp", "cp", "gpus", "global_batch"))
        sharding, dp = "fsdp" if row["fsdp"] else "zero1", gpus // (tp * pp * cp)
        layout = ParallelLayout(
            dp, tp, pp, row["micro_batch"], sharding, "none", tp > 1, row["vp"], row["ep"], cp
        )
        step_s = batch * row["seq_len"] / (gpus * row["tokens_per_s_per_gpu"])
        runs.append(
            Run(row["model"], _GPUS[row["system"]], batch, layout, step_s, "float8", row["release"])
        )
    return runs


def _foundry() -> list[Run]:
    runs = []
    for row in pd.read_csv(FOLDER / "llm_foundry.csv").to_dict("records"):
        model = (row["layers"], row["d_model"], row["heads"], row["vocab"], row["seq_len"], "fused")
        checkpointing = "full" if row["activation_checkpointing"] else "none"
        layout = ParallelLayout(row["gpus"], 1, 1, row["micro_batch"], "fsdp", checkpointing)
        step_s = row["global_batch"] * row["seq_len"] / row["tokens_per_s"]
        runs.append(Run(model, row["gpu"].replace("_", "-"), row["global_batch"], layout, step_s))
    return runs


def _vtrain() -> list[Run]:
    """Read vTrain's runs, all with the smallest padded vocabulary. They differ by under 2%."""
    runs = []
    for row in pd.read_csv(FOLDER / "vtrain_one_node.csv").to_dict("records"):
        model = (row["layers"], row["hidden"], row["heads"], 50304, row["seq_len"], "unfused")
        layout = ParallelLayout(row["dp"], row["tp"], row["pp"], row["micro_batch"], "none", "full")
        runs.append(Run(model, "a100-40gb", row["global_batch"], layout, row["iteration_ms"] / 1e3))
    return runs


def _megatron() -> list[Run]:
    """Read Megatron's runs from the table in the folder's README."""
    lines = [
        line.strip("| ").split(" | ") for line in (FOLDER / "README.md").read_text().splitlines()
    ]
    runs = []
    for cells in (cells for cells in lines if len(cells) == 9 and cells[0].isdigit()):
        width, heads, layers, pp, stages, batch, micro_batch = map(int, cells[:7])
        model = (layers, width, heads, 51200, 2048, "unfused")
        for checkpointing, seconds in (("full", cells[7]), ("attention", cells[8])):
            by_tokens = checkpointing == "attention"
            layout = ParallelLayout(1, 8, pp, micro_batch, "none", checkpointing, by_tokens, stages)
            runs.append(Run(model, "a100-80gb", batch, layout, float(seconds)))
    return runs
