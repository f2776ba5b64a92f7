"""The `rig` object that the Snakemake rules call. It also decides which jobs must run."""

import json
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchrig.core import locations, own_outputs, parent_watchdog, record
from torchrig.core.errors import RigError
from torchrig.core.files import write_json
from torchrig.study import summary
from torchrig.study.adapter import hooks
from torchrig.study.adapter.invocation import Invocation, exit_on_error
from torchrig.study.adapter.stamps import Stamps
from torchrig.study.config.jobs import Job, Study, make_study
from torchrig.study.config.reading import load_settings
from torchrig.study.plan import listing
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.plan.reuse import RecordReuse, ReusePolicy, update_arms
from torchrig.study.run import attempt
from torchrig.study.runtimes import cluster, downloads, engines
from torchrig.study.runtimes.variables import recorded_variables
from torchrig.study.steps import RunPlan

_STUDY_TARGETS = {"all", "report", "paper", "archive"}  # the targets that take every result
_SETUP_TARGETS = {"image", "fetch_models"}  # the targets that need none
_SUBMITTED = "submitted.json"


class Rig:
    def __init__(self, workflow: Any) -> None:
        with exit_on_error():
            hooks.require_internals(workflow)
            hooks.require_own_names(workflow)
            self.study = _load(workflow)
        self.workflow = workflow
        self.names = list(dict.fromkeys(job.name for job in self.study.jobs))
        self.swept = list(dict.fromkeys(job.name for job in self.study.jobs if job.sweep))
        self.stamps, self.invocation = Stamps(self.study), Invocation(self.study.root)
        self.runtime: engines.Runtime | None = None
        self.targets: set[str] = set()
        self.reused: dict[str, str] = {}  # by job: where a result from elsewhere came from
        hooks.quieten_logging(workflow, self._is_ours)
        hooks.before_planning(workflow, self._plan)
        hooks.after_running(workflow, self._finish, self._summarize_finished_jobs)

    def stamp(self, step: str) -> str:
        return str(self.stamps.of_step(step))

    @property
    def summary_file(self) -> str:
        """The path of summary.csv, as a user's rule would spell it."""
        return str(Path(self.study.settings.results, "summary.csv").expanduser())

    def job_output(self, name: str) -> str:
        return self.stamp(f"jobs/{name}.sweep/{{point}}" if name in self.swept else f"jobs/{name}")

    def rule_name(self, name: str) -> str:
        return f"torchrig_sweep_{name}" if name in self.swept else name

    def results_of(self, name: str | None = None) -> list[str]:
        return [str(self.stamps.of_job(job)) for job in self.study.jobs if name in (None, job.name)]

    def needs(self, _: Any) -> list[str]:
        """Return a job's inputs: the image's stamp if the image must be built first, else none."""
        building = "image" in self.targets or (self.runtime and self.runtime.needs_build)
        return [self.stamp("image")] if building else []

    def archive_needs(self, _: Any) -> list[str]:
        """Return the stamps of the jobs that the same command runs, for the archive to wait for."""
        return [str(self.stamps.of_job(job)) for job in self._jobs_asked_for()]

    def command(self, step: str) -> Callable[[Any], str]:
        program = [sys.executable, "-P", "-m", "torchrig.study.steps", step]
        return lambda _: shlex.join([*program, str(self.invocation.plan_file)])

    def threads(self, _: Any) -> int:
        """Claim all of Snakemake's cores, so that a local job runs alone."""
        return 1 if hooks.is_scheduled(self.workflow) else int(self.workflow.cores)

    def resources(self, name: str) -> dict[str, Callable[[Any], Any]]:
        """Return a function for each resource to request from a scheduler.

        A local run ignores them, and a function that returns None requests nothing.
        """
        jobs = {job.key.partition("/")[2]: job for job in self.study.jobs if job.name == name}
        profile = hooks.profile_defaults(self.workflow)

        def amount_of(resource: str) -> Callable[[Any], Any]:
            def amount(wildcards: Any) -> Any:
                job = jobs[wildcards.get("point", "")]
                scheduled = hooks.is_scheduled(self.workflow)
                asked = cluster.resources(self.study, job, profile, ask_slurm=scheduled)
                return asked.get(resource)

            return amount

        # The executor is not known yet, so only the amounts may depend on Slurm's nodes.
        names: set[str] = set()
        for job in jobs.values():
            names.update(cluster.resources(self.study, job, profile, ask_slurm=False))
        return {resource: amount_of(resource) for resource in sorted(names)}

    def stop_on_signals(self) -> None:
        self.invocation.stop_on_signals()

    def _plan(self) -> None:
        reasons: dict[str, str] = {}
        with exit_on_error():
            if hooks.is_touching(self.workflow):
                raise RigError(
                    "--touch cannot make a result current, since its record says what it was "
                    "measured with. `torchrig report . FOLDER` draws the records as they are."
                )
            submitted = self._submitted()
            if not self.workflow.remote_exec:
                sweep_rules = {name: self.rule_name(name) for name in self.swept}
                self.targets = hooks.configure_reruns(self.workflow, sweep_rules)
                if self._may_change_stamps():
                    reasons = self._match_stamps(submitted)
            plan = RunPlan(
                study=self.study,
                scheduled=hooks.is_scheduled(self.workflow),
                reasons=reasons,
                submitted=submitted,
                targets=sorted(self.targets),
                snakefiles=hooks.snakefiles(self.workflow),
            )
            self.invocation.publish(plan)

    def _submitted(self) -> dict[str, Any]:
        """Return the submitting host's variables and profile, which are part of the fingerprint.

        A process on a compute node has another environment, so it reads them from a file.
        """
        if self.workflow.remote_exec:
            return dict(json.loads(self.stamps.of_step(_SUBMITTED).read_bytes()))
        if not hooks.is_scheduled(self.workflow):
            return {}
        return {"variables": recorded_variables(), "profile": hooks.profile(self.workflow)}

    def _may_change_stamps(self) -> bool:
        if self._is_dry_run():
            return not parent_watchdog.is_locked(self.study.results / ".lock")
        self.invocation.lock(self.study.results)
        return True

    def _match_stamps(self, submitted: dict[str, Any]) -> dict[str, str]:
        """Make the stamp files match the records. Return why each stale job must run."""
        self.stamps.of_step("image").unlink(missing_ok=True)
        if self.targets <= _SETUP_TARGETS - set(self.names):
            return {}
        if not hooks.is_scheduled(self.workflow):
            self.runtime = engines.choose_if_any(self.study)
        elif not self._is_dry_run():
            self._fetch_for_nodes()
        if self.targets & {"all", "report"} or self._has_users_target():
            # Now, since Snakemake deletes summary.csv if a rule of the user's asks for it.
            own_outputs.require_no_other_report(self.study.results)
        for job in self.study.jobs:
            record.require_replaceable(self.study.results / job.key)
        reasons = self._reasons_to_run(Fingerprints(self.study, self.runtime, submitted))
        asked_for, forced = self._jobs_asked_for(), hooks.is_forced(self.workflow)
        if self.runtime and any(job.key in reasons or forced for job in asked_for):
            attempt.require_runnable(self.study, asked_for, engines.choose(self.study))
        if hooks.is_scheduled(self.workflow):
            for job in (job for job in asked_for if job.key in reasons or forced):
                cluster.require_room(self.study, job, hooks.profile_defaults(self.workflow))
        if not self._is_dry_run():
            write_json(self.stamps.of_step(_SUBMITTED), submitted)
            update_arms(self.study)
            listing.update(self.study, replace_all=bool(self.targets & _STUDY_TARGETS))
        self.stamps.match(set(reasons))
        return reasons

    def _fetch_for_nodes(self) -> None:
        """Download hub models on the submitting host, since most compute nodes are offline."""
        try:
            downloads.fetch_all(self._jobs_asked_for())
        except RigError as error:
            print(f"torchrig: {error} The nodes will try for themselves.", file=sys.stderr)

    def _reasons_to_run(self, fingerprints: Fingerprints) -> dict[str, str]:
        jobs = self.study.jobs
        if hooks.is_forced(self.workflow):
            return {job.key: why for job in jobs if (why := fingerprints.why_stale(job))}
        accept = (
            ReusePolicy.ANY if self.targets <= {"paper", "archive"} else ReusePolicy.UNREPEATABLE
        )
        reuse, reasons = RecordReuse(fingerprints, accept, dry_run=self._is_dry_run()), {}
        for job in jobs:
            # An earlier record is restored from history/ only for a job that this run asks for.
            is_wanted = bool(self.targets & {*_STUDY_TARGETS, job.name}) or self._has_users_target()
            if why := reuse.why_run(job, from_history=is_wanted):
                reasons[job.key] = why
        self.reused = reuse.notes
        return reasons

    def _is_ours(self, rule: str) -> bool:
        return rule in {*_STUDY_TARGETS, *_SETUP_TARGETS, *self.names} or rule.startswith(
            "torchrig_"
        )

    def _has_users_target(self) -> bool:
        """Say whether a target is the user's own rule, which may need every result."""
        return not all(map(self._is_ours, self.targets))

    def _is_dry_run(self) -> bool:
        return not self.workflow.execution_settings or self.workflow.dryrun

    def _finish(self) -> None:
        """Print the summary, and exit with 1 if a job failed.

        The jobs' commands always exit with 0.
        """
        if "report" in hooks.planned_rules(self.workflow):
            self.targets.add("report")
        with exit_on_error():
            lines, ok = summary.of_run(self.study, self._jobs_planned(), self.targets)
        asked_for = [
            job.key for job in self.study.jobs if self.targets & {*_STUDY_TARGETS, job.name}
        ]
        reused = {key: self.reused[key] for key in asked_for if key in self.reused}
        self.invocation.closing_messages += [*summary.of_reuse(reused), *lines]
        if not ok:
            raise SystemExit(1)

    def _summarize_finished_jobs(self) -> None:
        """A step that fails or is interrupted must not hide the warnings of the jobs before it."""
        jobs = [job for job in self._jobs_planned() if self.stamps.of_job(job).exists()]
        with suppress(RigError, OSError):
            self.invocation.closing_messages += summary.summarize(self.study, jobs)[0]

    def _jobs_planned(self) -> list[Job]:
        """List the jobs that were asked for, and those that a rule of the user's depends on."""
        rules = hooks.planned_rules(self.workflow)
        asked_for = {job.key for job in self._jobs_asked_for()}
        return [
            job
            for job in self.study.jobs
            if job.key in asked_for
            or (self.rule_name(job.name) in rules and self.stamps.of_job(job).exists())
        ]

    def _jobs_asked_for(self) -> list[Job]:
        everything = self.targets & {"all", "report", "paper"}
        if "archive" in self.targets and hooks.is_forced(self.workflow):
            return self.study.jobs
        return [job for job in self.study.jobs if everything or job.name in self.targets]


def _load(workflow: Any) -> Study:
    root, given = Path.cwd().resolve(), workflow.config_settings
    beside = Path(str(workflow.main_snakefile)).parent
    defaults = [folder / "config/config.yaml" for folder in (root, beside)]
    files = [*[path for path in defaults if path.is_file()][:1], *given.configfiles]
    if not files and not given.config:
        raise RigError(f"There is no {locations.shorten(defaults[0], root)}. Try `torchrig init .`")
    return make_study(load_settings(files, given.config), root)
