"""A forecast of speed and memory on GPUs that are not here. Nothing in it is measured.

One step is traced on fake tensors, each layout is applied to that trace by rule, and its operators
and collectives are costed from the machine's rates. Ranges are from the errors on published runs.
"""

from typing import Any, Literal

from torchrig import Context
from torchrig.features.forecast import api
from torchrig.features.forecast.rows import record_layouts, record_scaling
from torchrig.params import File, InputShape, Model, Optimizer, Positive, Size

EXPECTED_S = {"smoke": 10, "quick": 20}
PRESETS = {"smoke": {"model": ["llama_small"], "gpus": 16, "batch": 64}}


def run(
    ctx: Context,
    *,
    model: list[Model] = ["llama"],
    input_shape: InputShape | None = None,
    samples: Size | None = None,
    tokens_per_sample: Positive | None = None,
    gpu: str | None = None,
    records: list[File] | None = None,
    gpus: Size = 64,
    gpus_per_node: Size | None = None,
    nvlink_domain: Size | None = None,
    node_gbps: Positive | None = None,
    batch: Size = 512,
    precision: Literal["mixed", "bfloat16", "float32", "float8"] = "mixed",
    software: Literal["eager", "fused"] | None = None,
    optimizer: Optimizer = "Adam",
    float32_gradients: bool = False,
    imbalance: Positive = 1.0,
    anchor: File | None = None,
    layouts: list[dict[str, Any]] | None = None,
    plan: dict[str, Literal["column", "row", "colwise", "rowwise"]] | None = None,
) -> None:
    """
    gpu: `a100-40gb`, `a100-80gb`, `h100-80gb` (the default), `h200`, `b200` or `gb200`.
    records: In place of `gpu`, the `record.json` of your own `precision` and `collectives`.
    gpus: How many there are.
    gpus_per_node: By default 8, or 4 for `gb200`.
    nvlink_domain: The GPUs that NVLink joins. By default a node's, or 72 for `gb200`.
    node_gbps: Each node's network, in Gbit/s. By default 200 for each A100, and else 400 a GPU.
    batch: The whole batch.
    precision: `mixed` and `float8` have float32 master weights. `float32` needs `records`.
    software: By default `fused` with float8, Blackwell, `ep` or `cp`, and else `eager`.
    float32_gradients: Accumulate and reduce the gradients in float32.
    imbalance: The tokens of the fullest expert-parallel rank, over the mean.
    anchor: The `record.json` of a `training` or `script` run of this model on this GPU.
    layouts: Each with keys such as `dp`, `tp` and `micro_batch`. By default all are searched.
    plan: Which linear layers tensor parallelism splits. By default the model's `tp_plan`.
    """
    machine = api.choose_machine(
        gpu, records, precision, gpus, gpus_per_node, node_gbps, nvlink_domain
    )
    assumptions = api.parse_assumptions(optimizer, float32_gradients, imbalance, anchor)
    ctx.partial_record["environment"]["forecast_for"] = f"{gpus} x {machine.name}"
    is_search = layouts is None

    names = [model] if isinstance(model, str) else dict.fromkeys(model)
    for name in names:
        ctx.progress(f"{name}: tracing")
        work = api.load_model(
            name, input_shape=input_shape, samples=samples, tokens_per_sample=tokens_per_sample
        )
        ctx.model(work)
        forecaster = api.build_forecaster(
            work,
            machine,
            precision,
            batch,
            plan,
            software=software,
            layouts=layouts,
            assumptions=assumptions,
            progress=ctx.progress,
        )

        record_layouts(ctx, forecaster.answer(gpus, layouts), work.name, searched=is_search)
        if is_search:
            ctx.progress(f"{name}: scaling")
            record_scaling(ctx, forecaster.scaling(gpus), work.name)
