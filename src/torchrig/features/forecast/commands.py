"""`torchrig forecast` predicts speed and memory on many GPUs."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchrig.cli.shared import (
    MODEL_HELP,
    AsJson,
    ModelArguments,
    SampleShape,
    parse_shape,
    print_json,
    print_lines,
    require_torch,
    resolve_model,
)


def forecast(
    models: Annotated[list[str], Argument(metavar="MODEL...", help=MODEL_HELP)],
    gpus: Annotated[int, Option(min=1, help="The number of GPUs.")] = 8,
    batch: Annotated[int, Option(min=1, help="The global batch size.")] = 512,
    gpu: Annotated[
        str | None,
        Option(help="a100-40gb, a100-80gb, h100-80gb (the default), h200, b200 or gb200."),
    ] = None,
    records: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="Your precision and collectives records, in place of --gpu."),
    ] = None,
    gpus_per_node: Annotated[
        int | None, Option(min=1, help="The GPUs in one node. By default 8, or 4 for gb200.")
    ] = None,
    nvlink_domain: Annotated[
        int | None, Option(min=1, help="The GPUs that NVLink joins, if more than a node's.")
    ] = None,
    node_gbps: Annotated[float | None, Option(help="Each node's network, in Gbit/s.")] = None,
    precision: Annotated[
        str, Option(help="mixed, bfloat16, float8, or with --records float32.")
    ] = "mixed",
    software: Annotated[
        str | None,
        Option(help="eager or fused. By default fused with float8, Blackwell, ep or cp."),
    ] = None,
    optimizer: Annotated[str, Option(help="torch's name for one, or FILE.py:FUNCTION.")] = "Adam",
    float32_gradients: Annotated[
        bool, Option("--float32-gradients", help="Accumulate and reduce them in float32.")
    ] = False,
    imbalance: Annotated[
        float, Option(min=1, help="The fullest expert-parallel rank's tokens, over the mean.")
    ] = 1.0,
    anchor: Annotated[
        Path | None, Option(metavar="PATH", help="A training or script record of this model.")
    ] = None,
    layout: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE,...", help="Such as tp=2,sharding=zero1. By default it searches."
        ),
    ] = None,
    input_shape: SampleShape = None,
    model_arg: ModelArguments = None,
    as_json: AsJson = False,
) -> None:
    """Forecast speed and memory on many GPUs, without a GPU.

    Several models give one table. Exits with 1 if any has no layout that is sure to fit.
    """
    from torchrig.study.config.model_arguments import assignments

    layouts = [assignments("--layout", text.split(",")) for text in layout or []]
    names = [resolve_model(model, model_arg) for model in models]
    shape = parse_shape(input_shape)

    require_torch("forecast")
    from torchrig.features.forecast import api
    from torchrig.features.forecast.answers import as_plain_data, side_by_side

    by_model = {
        model: api.forecast(
            model,
            gpus=gpus,
            batch=batch,
            gpu=gpu,
            records=records,
            gpus_per_node=gpus_per_node,
            nvlink_domain=nvlink_domain,
            node_gbps=node_gbps,
            precision=precision,
            software=software,
            optimizer=optimizer,
            float32_gradients=float32_gradients,
            imbalance=imbalance,
            anchor=anchor,
            layouts=layouts or None,
            input_shape=shape,
            progress=partial(_show_progress, model),
        )
        for model in names
    }

    if as_json:
        print_json(as_plain_data(by_model, searched=not layouts))
    else:
        print_lines(["\n\n".join(map(str, by_model.values()))])
        if len(by_model) > 1:
            print_lines(
                ["", "The first layout of each model, by forecast:", *side_by_side(by_model)]
            )
    for forecasts in by_model.values():
        if not any(result.fits == "yes" for result in forecasts):
            raise typer.Exit(1)


def _show_progress(model: str, text: str) -> None:
    print_lines([f"{model}: {text}"], sys.stderr)


COMMANDS = [forecast]
