"""What Snakemake's rules run: `python -m torchrig.study.steps STEP PLAN [STAMP]`.

STEP is `run`, which runs one job, or a key of `_STEPS`. PLAN is a JSON file with a `RunPlan`. STAMP
is the rule's output, an empty file that tells Snakemake that the step is done.
"""

import errno
import json
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from torchrig.core import parent_watchdog
from torchrig.core.errors import RigError
from torchrig.core.files import write_atomic
from torchrig.study import report_freshness, summary
from torchrig.study.config.jobs import Study
from torchrig.study.load import read_study
from torchrig.study.run.attempt import run_job
from torchrig.study.runtimes import downloads, engines, gpu_access

_STEP_MESSAGES = {
    "image": "Building the container image",
    "report": "Writing the report",
    "paper": "Writing the paper files",
    "archive": "Writing the archive",
}


class RunPlan(BaseModel):
    """What the Snakemake process tells its commands, in a file that it keeps locked as it runs."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    study: Study
    scheduled: bool  # the jobs go to a scheduler's nodes
    reasons: dict[str, str] = {}  # why each stale job runs
    submitted: dict[str, Any] = {}  # the inputs that only a scheduler's submitting process knows
    targets: list[str] = []
    snakefiles: list[Path] = []  # the main one first


def write_error_message(error: OSError, results: Path) -> str:
    """Word an error that came from writing to the results folder."""
    cause = "The disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
    return f"Cannot write to {results}: {cause}. Earlier results are untouched."


def _run(plan: RunPlan, stamp: Path) -> None:
    """Run the job that has this stamp, which is .../jobs/NAME or .../jobs/NAME.sweep/POINT."""
    below_jobs = stamp.parts[stamp.parts.index("jobs") + 1 :]
    key = "/".join(below_jobs).replace(".sweep/", "/")
    job = next(job for job in plan.study.jobs if job.key == key)

    print(f"  {key}: {plan.reasons.get(key, 'asked for')}", flush=True)
    result = run_job(plan.study, job, scheduled=plan.scheduled, submitted=plan.submitted)
    print(f"  {summary.headline(key, result)}", flush=True)


def _write(step: str, plan: RunPlan, plan_file: Path) -> None:
    """Do a step other than `run`. Its messages go to a file, to be shown after Snakemake's own."""
    if step in _STEP_MESSAGES:
        print(f"  {_STEP_MESSAGES[step]}", flush=True)
    messages = _STEPS[step](plan)
    if messages:
        with plan_file.with_suffix(".messages").open("a") as file:
            file.writelines(f"{json.dumps(text)}\n" for text in messages)  # each may span lines


def _build_image(plan: RunPlan) -> list[str]:
    jobs_will_run_here = set(plan.targets) != {"image"} and not plan.scheduled
    if jobs_will_run_here:
        gpu_access.require(plan.study, engines.choose_if_any(plan.study).name, may_pull=True)
    print(engines.build(plan.study))
    return []


def _fetch_models(plan: RunPlan) -> list[str]:
    downloads.fetch_all(plan.study.jobs)
    models = dict.fromkeys(model for job in plan.study.jobs for model in job.named.hub)
    return [f"In the cache: {', '.join(models)}" if models else "The study has no hub models."]


def _write_summary(plan: RunPlan) -> list[str]:
    """Write summary.csv again, since Snakemake deletes a rule's output before it runs the rule."""
    from torchrig.report.tables.row_tables import summary_csv

    write_atomic(plan.study.results / "summary.csv", summary_csv(read_study(plan.study)))
    return []


def _write_report(plan: RunPlan) -> list[str]:
    report_freshness.refresh(plan.study)
    return [] if "paper" in plan.targets else report_freshness.refresh_paper(plan.study)


def _write_paper(plan: RunPlan) -> list[str]:
    from torchrig.report.paper import write_paper

    messages = write_paper(read_study(plan.study), plan.study.results / "paper")
    has_report = (plan.study.results / "report.html").exists()
    if has_report and not report_freshness.is_current(plan.study):
        report_freshness.refresh(plan.study)  # or it would show other numbers than the paper
    return messages


def _write_archive(plan: RunPlan) -> list[str]:
    from torchrig.study.publish.pack import write_archive

    return write_archive(
        plan.study, scheduled=plan.scheduled, submitted=plan.submitted, snakefiles=plan.snakefiles
    )


_STEPS = {
    "image": _build_image,
    "fetch_models": _fetch_models,
    "summary": _write_summary,
    "report": _write_report,
    "paper": _write_paper,
    "archive": _write_archive,
}


def main(step: str, plan_file: str, stamp: str | None = None) -> None:
    plan = RunPlan.model_validate_json(Path(plan_file).read_bytes())
    try:
        parent_watchdog.interrupt_when_stopped(Path(plan_file))
        if step == "run":
            _run(plan, Path(stamp or ""))
        else:
            _write(step, plan, Path(plan_file))
        if stamp:
            Path(stamp).touch()
    except KeyboardInterrupt:
        sys.exit(130)
    except (RigError, OSError) as error:
        if isinstance(error, OSError):
            text = write_error_message(error, plan.study.results)
        else:
            text = str(error)
        try:
            Path(plan_file).with_suffix(".error").write_text(text)  # printed at the very end
        except OSError:
            print(f"torchrig: {text}", file=sys.stderr, flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
