"""All that torchrig uses of Snakemake beyond its documented interface.

pyproject.toml pins the minor versions on which this has been tested.
"""

import inspect
from collections.abc import Callable
from typing import Any

import snakemake
from snakemake.settings.enums import RerunTrigger

from torchrig.errors import RigError

_CHOOSING = {"slurm_partition", "constraint", "clusters", "gres", "gpu_model", "slurm_extra"}
TESTED = "9.27"
_ATTRIBUTES = ("_prepare_dag", "executor_plugin", "execute", "remote_exec", "dag_settings")


def require_internals(workflow: Any) -> None:
    """Without one of these, stale results would pass for current ones."""
    missing = [name for name in _ATTRIBUTES if not hasattr(workflow, name)]
    if not missing and "nolock" not in inspect.signature(workflow._prepare_dag).parameters:
        missing = ["_prepare_dag(nolock)"]
    if missing:
        raise RigError(
            f"Snakemake {snakemake.__version__} has no Workflow.{missing[0]}, which torchrig "
            f"needs. Run `pip install 'snakemake=={TESTED}.*'`."
        )


def before_planning(workflow: Any, call: Callable[[], None]) -> None:
    """The targets and the executor are known only once every Snakefile has been read."""
    prepare_dag = workflow._prepare_dag

    def wrapped(**options: Any) -> None:
        call()
        prepare_dag(**options | {"nolock": True})  # Snakemake's lock would outlive a SIGKILL

    workflow._prepare_dag = wrapped


def after_running(workflow: Any, call: Callable[[], None]) -> None:
    """`onsuccess` would stay silent, and exit with 0, when there is nothing to do."""
    execute = workflow.execute

    def wrapped(**options: Any) -> None:
        execute(**options)
        if not (workflow.remote_exec or workflow.dryrun):
            call()

    workflow.execute = wrapped


def is_scheduled(workflow: Any) -> bool:
    if workflow.remote_exec:
        return True
    plugin = workflow.executor_plugin
    return plugin is not None and plugin.common_settings.non_local_exec


def is_touching(workflow: Any) -> bool:
    plugin = workflow.executor_plugin
    return plugin is not None and plugin.common_settings.touch_exec


def is_forced(workflow: Any) -> bool:
    settings = workflow.dag_settings
    return bool(settings.forcetargets or settings.forceall)


def profile(workflow: Any) -> dict[str, str]:
    """Those of the profile's and the command line's resources that choose a kind of node."""
    settings, chosen = workflow.resource_settings, {}
    scopes = {"": settings.default_resources or {}, **settings.overwrite_resources}
    for rule, resources in scopes.items():
        for name in _CHOOSING & set(resources):
            value = resources[name]
            chosen[f"{rule}:{name}".lstrip(":")] = str(getattr(value, "raw", value))
    return chosen


def steer(workflow: Any, sweep_rules: dict[str, str]) -> set[str]:
    """Make the stamps alone decide what runs. Gives the targets, with the forced ones.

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
