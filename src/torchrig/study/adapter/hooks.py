"""Every use of Snakemake's private interface.

pyproject.toml pins the minor versions on which this has been tested.
"""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import snakemake
from snakemake.logging import logger
from snakemake.settings.enums import RerunTrigger

from torchrig.core.errors import RigError

# The resources that decide which kind of node a job gets.
_NODE_SELECTORS = {"slurm_partition", "constraint", "clusters", "gres", "gpu_model", "slurm_extra"}
# Snakemake's follow-up messages about an error that we have already printed.
_REPEATED_ERRORS = ("Shutting down", "Exiting because", "WorkflowError:\nAt least one job")
TESTED = "9.27"  # the version of Snakemake that an error message recommends
# The private attributes that we need a Workflow to have.
_ATTRIBUTES = ("_prepare_dag", "executor_plugin", "execute", "remote_exec", "dag_settings")


def require_internals(workflow: Any) -> None:
    """Refuse a Snakemake that lacks an internal we need to detect stale results."""
    missing = [name for name in _ATTRIBUTES if not hasattr(workflow, name)]
    if not missing and "nolock" not in inspect.signature(workflow._prepare_dag).parameters:
        missing = ["_prepare_dag(nolock)"]
    if missing:
        raise RigError(
            f"Snakemake {snakemake.__version__} has no Workflow.{missing[0]}, which torchrig "
            f"needs. Run `pip install 'snakemake=={TESTED}.*'`."
        )


def require_own_names(workflow: Any) -> None:
    """Refuse use as a Snakemake module with renamed rules, a prefix or its own config.

    We recognise targets by their names, and read the config from its files.
    """
    module = workflow.modifier
    outer = module.parent_modifier or module
    has_own_config = module.globals["config"] not in ({}, outer.globals["config"])
    renames_rules = module.modify_rulename("report") != "report"
    if renames_rules or module.path_modifier.prefix or has_own_config:
        raise RigError(
            "torchrig cannot be a Snakemake module with renamed rules, a prefix or a config of its"
            ' own. Use `include: WORKFLOW / "torchrig.smk"` instead.'
        )


def before_planning(workflow: Any, call: Callable[[], None]) -> None:
    """Run `call` just before Snakemake builds its DAG.

    The targets and the executor are known only then, once every Snakefile has been read.
    """
    prepare_dag = workflow._prepare_dag

    def wrapped(**options: Any) -> None:
        call()
        prepare_dag(**options | {"nolock": True})  # Snakemake's lock would outlive a SIGKILL

    workflow._prepare_dag = wrapped


def after_running(
    workflow: Any, on_success: Callable[[], None], on_failure: Callable[[], None]
) -> None:
    """Call one of the two functions when the workflow has ended.

    Snakemake's `onsuccess` does not run when there is nothing to do, so a stored failure would exit
    with 0.
    """
    execute = workflow.execute

    def wrapped(**options: Any) -> None:
        call = on_failure
        try:
            execute(**options)
            call = on_success
        finally:
            if not (workflow.remote_exec or workflow.dryrun):  # `execute` itself sets `dryrun`
                call()

    workflow.execute = wrapped


def quieten_logging(workflow: Any, is_ours: Callable[[str], bool]) -> None:
    """Hide Snakemake's banner and its messages about our rules, unless `--verbose` is given."""

    def is_shown(message: logging.LogRecord) -> bool:
        is_verbose = workflow.output_settings.verbose or workflow.output_settings.printshellcmds
        if is_verbose or is_dry_run(workflow) or is_scheduled(workflow):
            return True
        rule = getattr(message, "rule_name", None)
        if rule:
            return not is_ours(rule)
        text = message.getMessage()
        if message.levelno > logging.INFO:
            is_about_our_step = "torchrig.study.steps" in text
            return not (is_about_our_step or text.startswith(_REPEATED_ERRORS))
        return text.startswith("Nothing to be done")

    for handler in logger.handlers:
        if handler.name == "DefaultStreamHandler":
            handler.addFilter(is_shown)


def snakefiles(workflow: Any) -> list[Path]:
    """List the workflow's Snakefiles, the main one first."""
    files = [Path(workflow.main_snakefile)]
    files += [Path(file.get_path_or_uri(secret_free=True)) for file in workflow.included]
    return list(dict.fromkeys(file.absolute() for file in files))


def planned_rules(workflow: Any) -> set[str]:
    """Name the rules that the targets depend on, whether or not they had to run."""
    if workflow.dag is None:  # planning failed
        return set()
    return {job.rule.name for job in workflow.dag.jobs}


def is_scheduled(workflow: Any) -> bool:
    """Say whether jobs go to a scheduler such as Slurm, or this process runs under one."""
    if workflow.remote_exec:
        return True
    plugin = workflow.executor_plugin
    return plugin is not None and plugin.common_settings.non_local_exec


def is_dry_run(workflow: Any) -> bool:
    return not workflow.execution_settings or workflow.dryrun


def is_touching(workflow: Any) -> bool:
    plugin = workflow.executor_plugin
    return plugin is not None and plugin.common_settings.touch_exec


def is_forced(workflow: Any) -> bool:
    settings = workflow.dag_settings
    return bool(settings.forcetargets or settings.forceall)


def profile(workflow: Any) -> dict[str, str]:
    """Return the resources, from the profile or the command line, that select a kind of node.

    A default resource is under its name, and one rule's under RULE:NAME.
    """
    settings = workflow.resource_settings
    resources_by_rule = {"": settings.default_resources or {}, **settings.overwrite_resources}
    selectors = {}
    for rule, resources in resources_by_rule.items():
        for name in _NODE_SELECTORS & set(resources):
            key = f"{rule}:{name}" if rule else name
            selectors[key] = _resource_text(resources[name])
    return selectors


def profile_defaults(workflow: Any) -> dict[str, str]:
    """Return the user's default resources, without Snakemake's own, which use `input.size`."""
    resources = workflow.resource_settings.default_resources or {}
    texts = {name: _resource_text(resources[name]) for name in resources}
    defaults = {name: text for name, text in texts.items() if "input.size" not in text}
    if defaults.keys() & {"mem", "mem_mb_per_cpu"}:  # then we must not request `mem_mb` too
        defaults.setdefault("mem_mb", "")
    return defaults


def _resource_text(resource: Any) -> str:
    """Return a resource as the user wrote it, which may be an expression."""
    return str(getattr(resource, "raw", resource))


def configure_reruns(workflow: Any, sweep_rules: dict[str, str]) -> set[str]:
    """Let only the stamp files decide what runs. Return the targets, including forced ones.

    A stamp is the empty file that a rule has as its output in place of a result.

    `sweep_rules` maps a sweep's name to the rule that owns its outputs, which `--force` must reach.
    """
    settings = workflow.dag_settings
    settings.rerun_triggers = frozenset({RerunTrigger.MTIME})
    settings.force_incomplete = True  # an interrupted job just runs again
    targets = set(settings.targets) or {"report"}
    forced = set(settings.forcerun)
    if settings.forcetargets:
        forced |= targets
    owners = {rule for name, rule in sweep_rules.items() if name in forced}
    settings.forcerun = frozenset({*settings.forcerun, *owners})
    return targets | forced
