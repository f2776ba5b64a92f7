"""`torchrig script` measures one training command, with no study."""

import os
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchrig.cli.shared import Html, print_json, print_lines, require_torch, section_lines
from torchrig.core.errors import RigError
from torchrig.core.record import Record
from torchrig.core.spec import THREAD_VARIABLES
from torchrig.core.temporary_folders import temporary_folder
from torchrig.params import script_files, split_command


def script(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="Such as `python train.py --lr 3e-4`.")
    ],
    steps: Annotated[int, Option(min=1, help="Optimizer steps that are timed.")] = 50,
    processes: Annotated[int, Option(min=1, help="Fresh processes to time.")] = 1,
    device: Annotated[str, Option(help="The type of device that the script trains on.")] = "auto",
    samples: Annotated[
        int | None, Option(min=1, help="In one step over all ranks, if its inputs do not tell.")
    ] = None,
    tokens_per_sample: Annotated[
        float | None, Option(min=1, help="If the model's inputs do not tell.")
    ] = None,
    stall_s: Annotated[
        float, Option(min=1, help="Seconds without a step, after which it counts as hung.")
    ] = 300,
    timeout_s: Annotated[float, Option(min=1, help="Seconds for the whole measurement.")] = 3600,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the record, output and traces here.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the record.")] = False,
    html: Html = None,
) -> None:
    """Measure a training script as it is: step time, throughput, MFU, memory and what to fix.

    Whatever it writes or deletes is set aside, so none of your files changes.
    """
    from torchrig.report import sections
    from torchrig.report.render import pages
    from torchrig.report.results.records import WITHOUT_STUDY, Results
    from torchrig.study.config.jobs import make_study
    from torchrig.study.config.schema import Settings
    from torchrig.study.run import attempt

    require_torch("script")
    command_line = _pin_to_callers_shell(command)
    files = script_files(command_line)
    name = Path(files[0]).name if files else "script"
    entry = {
        "commands": {name: command_line},
        "steps": steps,
        "processes": processes,
        "samples": samples,
        "tokens_per_sample": tokens_per_sample,
        "stall_s": stall_s,
        "timeout_s": timeout_s,
    }

    # The command runs as the only job of a study that exists just for this call.
    with temporary_folder() as scratch:
        settings = {"runtime": "host", "device": device, "results": str(out or scratch)}
        study = make_study(Settings(**settings, experiments={"script": entry}), Path.cwd())  # type: ignore[arg-type]
        with redirect_stdout(sys.stderr):  # its progress
            record = attempt.run_job(study, study.jobs[0], scheduled=False)
        record = _with_option_names(record, keys=[*entry, "device"])
        if record["status"] != "ok":
            raise RigError(record["reason"])

        document = sections.document(
            Results(study.results, {"script": record | {WITHOUT_STUDY: True}})
        )
        (section,) = document.sections
        if html:
            section.files.clear()  # the page lies elsewhere
            pages.write_html(document, html)

    if as_json:
        print_json(record)
    else:
        print_lines([f"On {section.where}.", *section_lines(section, hidden_column="Command")])


def _with_option_names(record: Record, keys: list[str]) -> Record:
    """Reword the record's messages, so that a config key such as `stall_s` reads `--stall-s`."""

    def reword(text: str) -> str:
        for key in keys:
            text = text.replace(f"`{key}`", f"`--{key.replace('_', '-')}`")
        return text

    return record | {
        "reason": record["reason"] and reword(record["reason"]),
        "findings": [finding | {"text": reword(finding["text"])} for finding in record["findings"]],
    }


def _pin_to_callers_shell(words: list[str]) -> str:
    """Return the command with the caller's thread settings and the program on the caller's PATH.

    A job would otherwise use its own threads and its own Python.
    """
    try:
        variables, words = split_command(words[0] if len(words) == 1 else shlex.join(words))
    except ValueError as error:
        raise RigError(f"The command {error}.") from None

    program = shutil.which(words[0])
    # A program beside torchrig's own Python is the one that the job would find anyway.
    if program and Path(program).parent != Path(sys.executable).parent:
        words[0] = program

    threads = {name: os.environ[name] for name in THREAD_VARIABLES if name in os.environ}
    assignments = [f"{name}={shlex.quote(value)}" for name, value in (threads | variables).items()]
    return " ".join([*assignments, shlex.join(words)])


COMMANDS = [script]
