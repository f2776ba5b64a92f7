"""`torchrig.forecast`: checks its arguments, and builds the model without its weights."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from torch import nn

from torchrig.core.errors import RigError, nearest
from torchrig.features.forecast import machines, measured_machine
from torchrig.features.forecast.answers import Forecasts
from torchrig.features.forecast.fitted import EAGER, FUSED, SOFTWARE
from torchrig.features.forecast.forecaster import Assumptions, Forecaster
from torchrig.features.forecast.layouts import whole_number
from torchrig.features.forecast.machines import Machine
from torchrig.features.forecast.measured_machine import RecordPath
from torchrig.features.forecast.precisions import PRECISIONS
from torchrig.features.forecast.traced_model import TracedModel
from torchrig.models import catalog
from torchrig.models.batch_probe import with_inferred_batch, with_stated_tokens
from torchrig.models.fake_tensors import FakeTensorRunner
from torchrig.models.meta_init import without_weights
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.tensor_values import dtype_name
from torchrig.models.user_models import as_workload
from torchrig.models.workload import Sizes, Workload

SIZES = Sizes(batch=2, pixels=224, tokens=2048)  # defaults for sizes that a model does not fix
_LONG_CONTEXT = 8192  # tokens, above which a search tries context parallelism


def forecast(
    model: Any,
    model_args: Mapping[str, Any] | None = None,
    *,
    gpus: int = 8,
    batch: int = 512,
    gpu: str | None = None,
    records: RecordPath | Sequence[RecordPath] | None = None,
    gpus_per_node: int | None = None,
    nvlink_domain: int | None = None,
    node_gbps: float | None = None,
    precision: str = "mixed",
    software: str | None = None,
    optimizer: Any = None,
    float32_gradients: bool = False,
    imbalance: float = 1.0,
    anchor: RecordPath | None = None,
    layouts: Sequence[Mapping[str, Any]] | None = None,
    inputs: Any = None,
    input_shape: Sequence[int] | None = None,
    plan: Mapping[str, str] | None = None,
    samples: int | None = None,
    tokens_per_sample: float | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> Forecasts:
    """Forecast a training step of `model` on `gpus` GPUs, with no GPU and no weights.

    `model` is a model's name, a function that builds one from `model_args`, or a module with its
    `inputs`. `batch` is the global batch. The machine is a built-in `gpu`, by default the H100, or
    the `records` of your own `precision` and `collectives`. Beside a `gpu`, records of
    `collectives` on several nodes give its network. Otherwise `node_gbps` does, in Gbit/s.
    `precision` is `mixed`, `bfloat16` or `float8`, or with records also `float32`.

    `software` is `eager` or `fused`. `imbalance` is the tokens of the fullest expert-parallel rank
    over the mean. `anchor` is a `training` or `script` record of this model on this GPU. `plan`
    says which linear layers tensor parallelism splits, in place of the model's `tp_plan`.
    `samples` and `tokens_per_sample` describe the model's own inputs, where those do not tell.

    Given `layouts` are forecast in order. Without them it searches, and returns the best first.
    """
    gpus = whole_number("gpus", gpus)
    batch = whole_number("batch", batch)
    machine = choose_machine(gpu, records, precision, gpus, gpus_per_node, node_gbps, nvlink_domain)
    assumptions = parse_assumptions(optimizer, float32_gradients, imbalance, anchor)
    user_layouts = _as_layout_list(layouts)

    progress("tracing")
    work = load_model(model, model_args, inputs, input_shape, samples, tokens_per_sample)
    forecaster = build_forecaster(
        work,
        machine,
        precision,
        batch,
        plan,
        software=software,
        layouts=user_layouts,
        assumptions=assumptions,
        progress=progress,
    )
    return forecaster.answer(gpus, user_layouts)


def _as_layout_list(layouts: Any) -> list[Any] | None:
    """Accept a single layout too. Anything that is no layout is refused when it is parsed."""
    if layouts is None:
        return None
    if isinstance(layouts, Iterable) and not isinstance(layouts, Mapping):
        return list(layouts)
    return [layouts]


def parse_assumptions(
    optimizer: Any, float32_gradients: bool, imbalance: float, anchor: RecordPath | None
) -> Assumptions:
    if not (isinstance(imbalance, Real) and 1 <= imbalance < math.inf):
        raise RigError(
            f"imbalance is the fullest load over the mean, at least 1, not {imbalance!r}."
        )
    return Assumptions(
        optimizer=OptimizerChoice.of(optimizer) if optimizer else None,
        float32_gradients=float32_gradients,
        imbalance=imbalance,
        anchor=anchor,
    )


def build_forecaster(
    work: Workload,
    machine: Machine,
    precision: str,
    batch: int,
    plan: Mapping[str, str] | None,
    *,
    software: str | None = None,
    layouts: Sequence[Any] | None = None,
    assumptions: Assumptions | None = None,
    progress: Callable[[str], object] = lambda _: None,
) -> Forecaster:
    """Trace `work`, and return its forecaster.

    `layouts` are those that will be asked for, since the default `software` depends on them.
    """
    if software is not None and software not in SOFTWARE:
        raise RigError(f"There is no software {software!r}. {nearest(str(software), SOFTWARE)}")
    traced = TracedModel(work, PRECISIONS[precision].dtype, on_gpu=machine.is_gpu, plan=plan)
    if software is None:
        # The published runs with any of these used fused software.
        is_recent = precision == "float8" or machine.generation == "blackwell"
        software = FUSED if is_recent or _splits_experts_or_tokens(traced, layouts) else EAGER
    return Forecaster(traced, machine.running(software), precision, batch, assumptions, progress)


def _splits_experts_or_tokens(traced: TracedModel, layouts: Sequence[Any] | None) -> bool:
    """Whether any of the `layouts` has expert or context parallelism.

    Without `layouts`, this says whether the model has the experts or the long context for those.
    """
    if layouts is None:
        return traced.experts > 0 or traced.sequence_length > _LONG_CONTEXT
    for layout in layouts:
        if isinstance(layout, Mapping) and (layout.get("ep", 1) != 1 or layout.get("cp", 1) != 1):
            return True
    return False


def choose_machine(
    gpu: str | None,
    records: RecordPath | Sequence[RecordPath] | None,
    precision: str,
    gpus: int,
    per_node: int | None,
    node_gbps: float | None,
    domain: int | None = None,
) -> Machine:
    """Describe the machine from a built-in `gpu`, from the user's `records`, or from both.

    With both, the records give only the network between nodes.
    """
    if precision not in PRECISIONS:
        raise RigError(f"There is no precision {precision!r}. {nearest(precision, PRECISIONS)}")
    if per_node is not None:
        per_node = whole_number("gpus_per_node", per_node)
    if domain is not None:
        domain = whole_number("nvlink_domain", domain)
    if node_gbps is not None and not (isinstance(node_gbps, Real) and 0 < node_gbps < math.inf):
        raise RigError(f"node_gbps must be a number above 0, not {node_gbps!r}.")

    paths = [records] if isinstance(records, str | os.PathLike) else records or []
    if paths and not gpu:
        dtype = dtype_name(PRECISIONS[precision].dtype)
        machine = measured_machine.from_records(paths, dtype, gpus, per_node, node_gbps, domain)
    elif precision == "float32":
        raise RigError(
            "The built-in GPUs are known in half precision only. For float32, give `records`."
        )
    else:
        machine = machines.built_in(str(gpu or "h100-80gb"), per_node, node_gbps, domain)

    if paths and gpu:
        measured = measured_machine.rates_between_nodes(measured_machine.read_records(paths))
        if not measured:
            raise RigError(
                "Give either `records` or a `gpu`, unless the records are of `collectives` on"
                " several nodes."
            )
        machine = replace(machine, network=replace(machine.network, measured=measured))
    if precision == "float8" and not machine.burst_float8:
        raise RigError(f"No float8 matmul is known for {machine.name}.")
    return machine


def load_model(
    model: Any,
    model_args: Mapping[str, Any] | None = None,
    inputs: Any = None,
    input_shape: Sequence[int] | None = None,
    samples: int | None = None,
    tokens_per_sample: float | None = None,
) -> Workload:
    """Build the workload of a model's name, of a function that builds it, or of a module.

    For a name or a function, no weights are allocated.
    """
    fake_device = FakeTensorRunner().as_probe_device()

    def to_workload(name: str, built: Any) -> Workload:
        work = as_workload(name, built, None, SIZES.batch)
        work = with_inferred_batch(work, samples, fake_device)
        return with_stated_tokens(work, tokens_per_sample)

    if isinstance(model, nn.Module):
        if model_args:
            raise RigError("A module is built already, and takes no `model_args`.")
        if inputs is None:
            raise RigError("A module needs `inputs`: a tensor, a tuple or a dict, of any batch.")
        return to_workload(type(model).__name__, (model, inputs))

    if not (isinstance(model, str) or callable(model)):
        raise RigError(f"A model is a name, a function or a module, not {model!r}.")
    if inputs is not None:
        raise RigError("`inputs` go with a module. A name or a function brings its own.")
    with without_weights():
        if not isinstance(model, str):
            name = getattr(model, "__name__", "the model")
            return to_workload(name, model(**(model_args or {})))
        args = dict(model_args or {}) | catalog.without_download(model)
        work = catalog.load(
            model,
            SIZES,
            input_shape=input_shape,
            model_args=args,
            samples=samples,
            tokens_per_sample=tokens_per_sample,
            fake_device=fake_device,
        )
    if work.left_out:
        raise RigError(f"A forecast of {work.name} would be incomplete: {work.left_out[0]}.")
    return replace(work, weights="none: it is only traced")
