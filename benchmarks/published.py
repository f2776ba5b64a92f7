"""The published runs and tables in ../shared/clusters, in the forecast's terms."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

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
# The table does not say so, but these runs need 321 GiB without an offload. The share is inferred.
_GB200_OFFLOAD = 0.5
_GPUS = {"DGX-H100": "h100-80gb", "DGX-B200": "b200", "DGX-GB200": "gb200"}


class Gpt(NamedTuple):
    """The arguments of the built-in `gpt`."""

    layers: int
    width: int
    heads: int
    vocab: int
    tokens: int
    attention: str


@dataclass(frozen=True)
class Run:
    model: str | Gpt  # a name is one in MODELS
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
def traced_model(model: str | Gpt) -> TracedModel:
    family, args = MODELS[model] if isinstance(model, str) else ("gpt", model._asdict())
    with without_weights():
        work = catalog.load(family, model_args=args)
    return TracedModel(work, torch.bfloat16)


def sets() -> dict[str, list[Run]]:
    """Return the runs on eager software, by their source."""
    return {"llm-foundry": _foundry(), "vTrain": _vtrain(), "Megatron": _megatron()}


def tables() -> pd.DataFrame:
    """Return the measured times of single matmuls and collectives."""
    files = ("gemm_nccl.csv", "gemm_nccl_fp8_blackwell.csv")
    return pd.concat([pd.read_csv(FOLDER / file) for file in files])


def bridge() -> list[Run]:
    """Return Megatron Bridge's float8 runs, the newest first."""
    table = pd.read_csv(FOLDER / "megatron_bridge.csv", dtype={"release": str})
    runs = []
    for row in table.to_dict("records"):
        layout = ParallelLayout(
            dp=row["gpus"] // (row["tp"] * row["pp"] * row["cp"]),
            tp=row["tp"],
            pp=row["pp"],
            micro_batch=row["micro_batch"],
            sharding="fsdp" if row["fsdp"] else "zero1",
            sequence_parallel=row["tp"] > 1,
            stages_per_rank=row["vp"],
            ep=row["ep"],
            cp=row["cp"],
            offload=_GB200_OFFLOAD if row["fsdp"] and row["system"] == "DGX-GB200" else 0,
        )
        tokens = row["global_batch"] * row["seq_len"]
        run = Run(
            model=row["model"],
            gpu=_GPUS[row["system"]],
            batch=row["global_batch"],
            layout=layout,
            step_s=tokens / (row["gpus"] * row["tokens_per_s_per_gpu"]),
            precision="float8",
            release=row["release"],
        )
        runs.append(run)
    return runs


def _foundry() -> list[Run]:
    runs = []
    for row in pd.read_csv(FOLDER / "llm_foundry.csv").to_dict("records"):
        model = Gpt(
            row["layers"], row["d_model"], row["heads"], row["vocab"], row["seq_len"], "fused"
        )
        layout = ParallelLayout(
            dp=row["gpus"],
            micro_batch=row["micro_batch"],
            sharding="fsdp",
            checkpointing="full" if row["activation_checkpointing"] else "none",
        )
        step_s = row["global_batch"] * row["seq_len"] / row["tokens_per_s"]
        runs.append(Run(model, row["gpu"].replace("_", "-"), row["global_batch"], layout, step_s))
    return runs


def _vtrain() -> list[Run]:
    """Read vTrain's runs, all with the smallest padded vocabulary. They differ by under 2%."""
    runs = []
    for row in pd.read_csv(FOLDER / "vtrain_one_node.csv").to_dict("records"):
        model = Gpt(row["layers"], row["hidden"], row["heads"], 50304, row["seq_len"], "unfused")
        layout = ParallelLayout(
            row["dp"], row["tp"], row["pp"], row["micro_batch"], checkpointing="full"
        )
        runs.append(Run(model, "a100-40gb", row["global_batch"], layout, row["iteration_ms"] / 1e3))
    return runs


def _megatron() -> list[Run]:
    """Read Megatron's runs from the table in the folder's README. Each line has two runs."""
    runs = []
    for line in (FOLDER / "README.md").read_text().splitlines():
        cells = line.strip("| ").split(" | ")
        if len(cells) != 9 or not cells[0].isdigit():
            continue
        width, heads, layers, pp, stages_per_rank, batch, micro_batch = map(int, cells[:7])
        model = Gpt(layers, width, heads, vocab=51200, tokens=2048, attention="unfused")
        for checkpointing, seconds in (("full", cells[7]), ("attention", cells[8])):
            layout = ParallelLayout(
                dp=1,
                tp=8,
                pp=pp,
                micro_batch=micro_batch,
                checkpointing=checkpointing,
                sequence_parallel=checkpointing == "attention",
                stages_per_rank=stages_per_rank,
            )
            runs.append(Run(model, "a100-80gb", batch, layout, float(seconds)))
    return runs
