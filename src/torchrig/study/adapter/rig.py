"""The `rig` object that the Snakemake rules call. It also decides which jobs must run.

A rule's output is a stamp, an empty file that stands for a result. Just before Snakemake plans, the
Rig compares each job with its record, and removes the stamps of stale jobs. Snakemake then runs the
rules whose stamps are missing. Each rule's command is a step of `torchrig.study.steps`, which reads
what was decided here from a plan file.
"""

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
from torchrig.report.results.records import distinct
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
_SUBMITTED = "submitted.json"  # what the host that submits jobs tells the compute nodes


class Rig:
    """Gives the rules in workflow/ their inputs, outputs, resources and commands.

    Snakemake calls some of these methods with a job's wildcards, which they ignore as `_`.
    """

    def __init__(self, workflow: Any) -> None:
        with exit_on_error():
            hooks.require_internals(workflow)
            hooks.require_own_names(workflow)
            self.study = _load(workflow)
        self.workflow = workflow
        self.names = distinct(job.name for job in self.study.jobs)  # of the entries
        self.swept = distinct(job.name for job in self.study.jobs if job.sweep)
        self.stamps = Stamps(self.study)
        self.invocation = Invocation(self.study.root)

        # Planning fills these in.
        self.runtime: engines.Runtime | None = None  # None if a scheduler picks the machine
        self.targets: set[str] = set()
        self.reused: dict[str, str] = {}  # by job: where a result from elsewhere came from

        hooks.quieten_logging(workflow, self._is_ours)
        hooks.before_planning(workflow, self._plan)
        hooks.after_running(
            workflow, on_success=self._finish, on_failure=self._summarize_finished_jobs
        )

    def stamp(self, step: str) -> str:
        return str(self.stamps.for_step(step))

    @property
    def summary_file(self) -> str:
        """The path of summary.csv, as a user's rule would spell it."""
        return str(Path(self.study.settings.results, "summary.csv").expanduser())

    def job_output(self, name: str) -> str:
        """Return the output of an entry's rule. A sweep's has the wildcard `point`."""
        if name in self.swept:
            return self.stamp(f"jobs/{name}.sweep/{{point}}")
        return self.stamp(f"jobs/{name}")

    def rule_name(self, name: str) -> str:
        return f"torchrig_sweep_{name}" if name in self.swept else name

    def results_of(self, name: str | None = None) -> list[str]:
        """Return the stamps of an entry's jobs, or by default those of all jobs."""
        return [
            str(self.stamps.for_job(job)) for job in self.study.jobs if name in (None, job.name)
        ]

    def needs(self, _: Any) -> list[str]:
        """Return a job's inputs: the image's stamp if the image must be built first, else none."""
        building = "image" in self.targets or (self.runtime and self.runtime.needs_build)
        return [self.stamp("image")] if building else []

    def archive_needs(self, _: Any) -> list[str]:
        """Return the stamps of the jobs that the same command runs, for the archive to wait for."""
        return [str(self.stamps.for_job(job)) for job in self._jobs_asked_for()]

    def command(self, step: str) -> Callable[[Any], str]:
        """Return a function that gives a step's shell command, as a rule's `params` takes one."""
        program = [sys.executable, "-P", "-m", "torchrig.study.steps", step]
        return lambda _: shlex.join([*program, str(self.invocation.plan_file)])

    def threads(self, _: Any) -> int:
        """Claim all of Snakemake's cores, so that a local job runs alone."""
        return 1 if hooks.is_scheduled(self.workflow) else int(self.workflow.cores)

    def resources(self, name: str) -> dict[str, Callable[[Any], Any]]:
        """Return a function for each resource to request from a scheduler.

        A local run ignores them, and a function that returns None requests nothing.
        """
        job_by_point = {
            job.key.partition("/")[2]: job for job in self.study.jobs if job.name == name
        }
        profile = hooks.profile_defaults(self.workflow)

        def amount_of(resource: str) -> Callable[[Any], Any]:
            def amount(wildcards: Any) -> Any:
                job = job_by_point[wildcards.get("point", "")]
                scheduled = hooks.is_scheduled(self.workflow)
                requested = cluster.resources(self.study, job, profile, ask_slurm=scheduled)
                return requested.get(resource)

            return amount

        # The executor is not known yet, so only the amounts may depend on Slurm's nodes.
        names: set[str] = set()
        for job in job_by_point.values():
            names.update(cluster.resources(self.study, job, profile, ask_slurm=False))
        return {resource: amount_of(resource) for resource in sorted(names)}

    def stop_on_signals(self) -> None:
        self.invocation.stop_on_signals()

    def _plan(self) -> None:
        """Decide which jobs must run, and write the plan that the rules' commands read."""
        reasons: dict[str, str] = {}
        with exit_on_error():
            if hooks.is_touching(self.workflow):
                raise RigError(
                    "--touch cannot make a result current, since its record says what it was "
                    "measured with. `torchrig report . FOLDER` draws the records as they are."
                )
            submitted = self._submitted()
            if not self.workflow.remote_exec:  # on a node, the submitting process has decided
                sweep_rules = {name: self.rule_name(name) for name in self.swept}
                self.targets = hooks.configure_reruns(self.workflow, sweep_rules)
                if self._claim_stamps():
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
            return dict(json.loads(self.stamps.for_step(_SUBMITTED).read_bytes()))
        if not hooks.is_scheduled(self.workflow):
            return {}
        return {"variables": recorded_variables(), "profile": hooks.profile(self.workflow)}

    def _claim_stamps(self) -> bool:
        """Lock the results, and say whether this process may change the stamps.

        A dry run takes no lock, and leaves the stamps alone while another run has it.
        """
        if hooks.is_dry_run(self.workflow):
            return not parent_watchdog.is_locked(self.study.results / ".lock")
        self.invocation.lock(self.study.results)
        return True

    def _match_stamps(self, submitted: dict[str, Any]) -> dict[str, str]:
        """Make the stamp files match the records. Return why each stale job must run."""
        self.stamps.for_step("image").unlink(missing_ok=True)
        setup_targets = _SETUP_TARGETS - set(self.names)  # an entry may be called `fetch_models`
        if self.targets <= setup_targets:
            return {}

        is_dry_run = hooks.is_dry_run(self.workflow)
        if not hooks.is_scheduled(self.workflow):
            self.runtime = engines.choose_if_any(self.study)
        elif not is_dry_run:
            self._fetch_for_nodes()

        self._require_replaceable_outputs()
        reasons = self._reasons_to_run(Fingerprints(self.study, self.runtime, submitted))
        self._require_runnable(stale=set(reasons))

        if not is_dry_run:
            write_json(self.stamps.for_step(_SUBMITTED), submitted)
            update_arms(self.study)
            listing.update(self.study, replace_all=bool(self.targets & _STUDY_TARGETS))
        self.stamps.match(stale=set(reasons))
        return reasons

    def _require_replaceable_outputs(self) -> None:
        """Raise if the run would overwrite a file that torchrig must leave alone."""
        if self.targets & {"all", "report"} or self._has_users_target():
            # This cannot wait: Snakemake deletes summary.csv if a rule of the user's asks for it.
            own_outputs.require_no_other_report(self.study.results)
        for job in self.study.jobs:
            record.require_replaceable(self.study.results / job.key)

    def _require_runnable(self, stale: set[str]) -> None:
        """Raise if the jobs that are about to run cannot start, here or on the cluster."""
        asked_for = self._jobs_asked_for()
        is_forced = hooks.is_forced(self.workflow)
        to_run = [job for job in asked_for if is_forced or job.key in stale]
        if self.runtime and to_run:
            attempt.require_runnable(self.study, asked_for, engines.choose(self.study))
        if hooks.is_scheduled(self.workflow):
            for job in to_run:
                cluster.require_room(self.study, job, hooks.profile_defaults(self.workflow))

    def _fetch_for_nodes(self) -> None:
        """Download hub models on the submitting host, since most compute nodes are offline."""
        try:
            downloads.fetch_all(self._jobs_asked_for())
        except RigError as error:
            print(f"torchrig: {error} The nodes will try for themselves.", file=sys.stderr)

    def _reasons_to_run(self, fingerprints: Fingerprints) -> dict[str, str]:
        """Return why each stale job must run, by the job's key.

        Unless the run is forced, an earlier record or another machine's may be reused for a job.
        `self.reused` then says where each such record came from.
        """
        if hooks.is_forced(self.workflow):
            reasons = {job.key: fingerprints.why_stale(job) for job in self.study.jobs}
            return {key: reason for key, reason in reasons.items() if reason}

        only_publishes = self.targets <= {"paper", "archive"}
        policy = ReusePolicy.ANY if only_publishes else ReusePolicy.UNREPEATABLE
        reuse = RecordReuse(fingerprints, policy, dry_run=hooks.is_dry_run(self.workflow))
        reasons = {}
        for job in self.study.jobs:
            # An earlier record is restored from history/ only for a job that this run asks for.
            is_wanted = self._is_targeted(job) or self._has_users_target()
            reasons[job.key] = reuse.why_run(job, from_history=is_wanted)
        self.reused = reuse.notes
        return {key: reason for key, reason in reasons.items() if reason}

    def _is_targeted(self, job: Job) -> bool:
        """Say whether one of our targets uses the job's result."""
        return job.name in self.targets or bool(self.targets & _STUDY_TARGETS)

    def _is_ours(self, rule: str) -> bool:
        our_targets = {*_STUDY_TARGETS, *_SETUP_TARGETS, *self.names}
        return rule in our_targets or rule.startswith("torchrig_")

    def _has_users_target(self) -> bool:
        """Say whether a target is the user's own rule, which may need every result."""
        return not all(map(self._is_ours, self.targets))

    def _finish(self) -> None:
        """Print the summary, and exit with 1 if a job failed.

        Snakemake cannot know of a failure, since the jobs' commands always exit with 0.
        """
        if "report" in hooks.planned_rules(self.workflow):
            self.targets.add("report")
        with exit_on_error():
            lines, ok = summary.summarize_run(self.study, self._jobs_planned(), self.targets)

        targeted = [job.key for job in self.study.jobs if self._is_targeted(job)]
        reused = {key: self.reused[key] for key in targeted if key in self.reused}
        self.invocation.closing_messages += [*summary.describe_reuse(reused), *lines]
        if not ok:
            raise SystemExit(1)

    def _summarize_finished_jobs(self) -> None:
        """Summarize the jobs that had finished when a step failed or was interrupted.

        Their warnings would otherwise never be printed.
        """
        jobs = [job for job in self._jobs_planned() if self.stamps.for_job(job).exists()]
        with suppress(RigError, OSError):
            lines, _ = summary.summarize(self.study, jobs)
            self.invocation.closing_messages += lines

    def _jobs_planned(self) -> list[Job]:
        """List the jobs that were asked for, and those that a rule of the user's depends on."""
        rules = hooks.planned_rules(self.workflow)
        asked_for = {job.key for job in self._jobs_asked_for()}
        return [
            job
            for job in self.study.jobs
            if job.key in asked_for
            or (self.rule_name(job.name) in rules and self.stamps.for_job(job).exists())
        ]

    def _jobs_asked_for(self) -> list[Job]:
        """List the jobs that the targets would run if they were stale."""
        if self.targets & {"all", "report", "paper"}:
            return self.study.jobs
        if "archive" in self.targets and hooks.is_forced(self.workflow):
            return self.study.jobs
        return [job for job in self.study.jobs if job.name in self.targets]


def _load(workflow: Any) -> Study:
    """Load the study from its config, any `--configfile`s, and `--config`."""
    root = Path.cwd().resolve()
    options = workflow.config_settings
    config = root / "config/config.yaml"
    beside_snakefile = Path(str(workflow.main_snakefile)).parent / "config/config.yaml"

    files = list(options.configfiles)
    if config.is_file():
        files.insert(0, config)
    elif beside_snakefile.is_file():
        files.insert(0, beside_snakefile)
    if not files and not options.config:
        raise RigError(f"There is no {locations.shorten(config, root)}. Try `torchrig init .`")
    return make_study(load_settings(files, options.config), root)
