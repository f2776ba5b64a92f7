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
from torchrig.features.forecast.answers import side_by_side as side_by_side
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
    gpus, batch = whole_number("gpus", gpus), whole_number("batch", batch)
    machine = choose_machine(gpu, records, precision, gpus, gpus_per_node, node_gbps, nvlink_domain)
    assumptions = assume(optimizer, float32_gradients, imbalance, anchor)
    given: Any = layouts
    if isinstance(given, Mapping) or not isinstance(given, Iterable | None):
        given = [given]
    given = None if given is None else list(given)
    progress("tracing")
    work = load(model, model_args, inputs, input_shape, samples, tokens_per_sample)
    options: dict[str, Any] = {"software": software, "layouts": given, "assumptions": assumptions}
    return prepare(work, machine, precision, batch, plan, progress=progress, **options).answer(
        gpus, given
    )


def assume(
    optimizer: Any, float32_gradients: bool, imbalance: float, anchor: RecordPath | None
) -> Assumptions:
    if not (isinstance(imbalance, Real) and 1 <= imbalance < math.inf):
        raise RigError(
            f"imbalance is the fullest load over the mean, at least 1, not {imbalance!r}."
        )
    return Assumptions(
        optimizer and OptimizerChoice.of(optimizer), float32_gradients, imbalance, anchor
    )


def prepare(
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
    """`layouts` are those that will be asked for, since the default `software` depends on them."""
    if software is not None and software not in SOFTWARE:
        raise RigError(f"There is no software {software!r}. {nearest(str(software), SOFTWARE)}")
    traced = TracedModel(work, PRECISIONS[precision].dtype, on_gpu=machine.is_gpu, plan=plan)
    if layouts is None:
        splits_anew = bool(traced.experts) or traced.sequence_length > _LONG_CONTEXT
    else:
        given = [each for each in layouts if isinstance(each, Mapping)]
        splits_anew = any(each.get(axis, 1) != 1 for each in given for axis in ("ep", "cp"))
    is_recent = splits_anew or precision == "float8" or machine.generation == "blackwell"
    machine = machine.running(software or (FUSED if is_recent else EAGER))
    return Forecaster(traced, machine, precision, batch, assumptions, progress)


def choose_machine(
    gpu: str | None,
    records: RecordPath | Sequence[RecordPath] | None,
    precision: str,
    gpus: int,
    per_node: int | None,
    node_gbps: float | None,
    domain: int | None = None,
) -> Machine:
    if precision not in PRECISIONS:
        raise RigError(f"There is no precision {precision!r}. {nearest(precision, PRECISIONS)}")
    per_node = None if per_node is None else whole_number("gpus_per_node", per_node)
    domain = None if domain is None else whole_number("nvlink_domain", domain)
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
        if not (measured := measured_machine.between_nodes(measured_machine.read_records(paths))):
            raise RigError(
                "Give either `records` or a `gpu`, unless the records are of `collectives` on"
                " several nodes."
            )
        machine = replace(machine, network=replace(machine.network, measured=measured))
    if precision == "float8" and not machine.burst_float8:
        raise RigError(f"No float8 matmul is known for {machine.name}.")
    return machine


def load(
    model: Any,
    model_args: Mapping[str, Any] | None = None,
    inputs: Any = None,
    input_shape: Sequence[int] | None = None,
    samples: int | None = None,
    tokens_per_sample: float | None = None,
) -> Workload:
    fake_device = FakeTensorRunner().as_probe_device()

    def of_user(name: str, built: Any) -> Workload:
        work = with_inferred_batch(
            as_workload(name, built, None, SIZES.batch), samples, fake_device
        )
        return with_stated_tokens(work, tokens_per_sample)

    if isinstance(model, nn.Module):
        if model_args:
            raise RigError("A module is built already, and takes no `model_args`.")
        if inputs is None:
            raise RigError("A module needs `inputs`: a tensor, a tuple or a dict, of any batch.")
        return of_user(type(model).__name__, (model, inputs))
    if not (isinstance(model, str) or callable(model)):
        raise RigError(f"A model is a name, a function or a module, not {model!r}.")
    if inputs is not None:
        raise RigError("`inputs` go with a module. A name or a function brings its own.")
    with without_weights():
        if not isinstance(model, str):
            name = getattr(model, "__name__", "the model")
            return of_user(name, model(**model_args or {}))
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
    return replace(work, weights="none: it is only traced")
