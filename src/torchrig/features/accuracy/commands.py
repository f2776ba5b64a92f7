"""`torchrig compare` finds the layers that a device, precision or port gets wrong."""

import re
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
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
from torchrig.core.errors import RigError


def compare(
    model: Annotated[str, Argument(help=MODEL_HELP)],
    candidate: Annotated[
        str | None,
        Option(help="A second implementation. With other names, it must load the same weights."),
    ] = None,
    device: Annotated[
        str, Option(help="Where the candidate runs, such as cuda or cuda:1.")
    ] = "auto",
    autocast: Annotated[
        str,
        Option(
            help="none, float16 or bfloat16. auto is a script's own, or else bfloat16 if nothing "
            "else differs."
        ),
    ] = "auto",
    dtype: Annotated[str | None, Option(help="Cast the candidate's weights to this.")] = None,
    loss_scale: Annotated[
        float | None, Option(min=1e-30, help="By default, chosen to suit float16.")
    ] = None,
    weights: Annotated[str | None, Option(help="A safetensors file or a state dict.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Samples in the batch.")] = None,
    input_shape: SampleShape = None,
    model_arg: ModelArguments = None,
    seed: Annotated[int, Option(min=0, help="Seeds the random weights and inputs.")] = 0,
    memory_mib: Annotated[
        float, Option(min=0, help="Recorded tensors beyond this many MiB go to disk.")
    ] = 1024,
    reproducers: Annotated[Path, Option(help="The folder for a script for each culprit.")] = Path(
        "reproducers"
    ),
    compiled: Annotated[
        bool, Option("--compile", help="Run the candidate under torch.compile.")
    ] = False,
    backend: Annotated[str | None, Option(help="torch.compile's backend, if not inductor.")] = None,
    save: Annotated[
        Path | None, Option(metavar="DIR", help="Save the reference in this new folder.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="DIR", help="Compare with a reference that --save wrote.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the layers that a device, precision, compiler or port gets wrong.

    Exits with 1 on a fault, and otherwise with 2 if anything could not be checked.
    """
    shape = parse_shape(input_shape)
    if not re.fullmatch(r"\w+(:\d+)?", device):
        raise RigError(f"--device {device}: give a device type, such as cuda or cuda:1.")
    autocast = _parse_choice("--autocast", autocast, ["auto", "none", "float16", "bfloat16"])
    if dtype:
        dtype = _parse_choice("--dtype", dtype, ["float32", "float16", "bfloat16"])
    if autocast == "auto" and (save or against):  # the other machine or version is what differs
        autocast = "none"
    if compiled and not backend:
        backend = "inductor"
    model = resolve_model(model, model_arg)
    if candidate:
        candidate = resolve_model(candidate, model_arg)

    require_torch("compare")
    from torchrig.features.accuracy.named_candidate import from_command_line

    loading = {"weights": weights, "batch": batch, "input_shape": shape, "seed": seed}
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a model may print
            chosen = from_command_line(model, loading, candidate, device, autocast, dtype, backend)
            diagnosis = chosen.diagnose(
                loss_scale=loss_scale,
                memory_mib=memory_mib,
                reproducers=reproducers,
                save=save,
                against=against,
            )
    except RigError:
        raise
    except Exception:  # the model's own error, which must not pass for a fault that was found
        sys.excepthook(*sys.exc_info())
        raise typer.Exit(2) from None

    reference = against or f"{chosen.work.name} in float64 on the CPU"
    if as_json:
        answer = {
            "ok": diagnosis.ok,
            "complete": diagnosis.complete,
            "culprits": diagnosis.culprits,
        }
        print_json(answer | asdict(diagnosis))
    else:
        print_lines([f"{chosen.name} on {chosen.device}, against {reference}.", str(diagnosis)])
    if not diagnosis.ok:
        raise typer.Exit(1)
    raise typer.Exit(0 if diagnosis.complete else 2)


def _parse_choice(option: str, value: str, choices: list[str]) -> str:
    from torchrig.study.config.values import one_of

    try:
        return str(one_of(choices)(value))
    except ValueError as error:
        raise RigError(f"{option} {value} {error}") from None


COMMANDS = [compare]
