"""Expands settings into jobs, refusing what could not run.

An entry of `experiments` is one job, or one job for each point of its sweep. If the experiment
compares arms over seeds, each of those jobs is split again, into one for each arm and seed.
"""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from torchrig.core import locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.signature import Signature, read_signature
from torchrig.params import Mesh
from torchrig.study.config import arms, commands, presentation, sweeps
from torchrig.study.config.parameters import (
    Dependencies,
    ParameterChecker,
    existing_data,
    existing_file,
)
from torchrig.study.config.schema import Entry, Resources, Settings
from torchrig.study.config.values import as_typed, as_used, explain, refusal

MAX_JOBS = 2000
RESERVED_NAMES = {"all", "report", "image", "paper", "archive", "archives", "figures", "traces"}
_REQUIRED_MESH_AXES = {"tensor_parallel": "tp", "expert_parallel": "ep", "context_parallel": "cp"}
_SWEEPABLE_ENTRY_KEYS = ("ranks", "nodes")  # torchrig's own keys, not the experiment's parameters


class Job(BaseModel):
    name: str  # of its entry in `experiments`
    key: str  # its folder under results/: the name, or NAME/POINT in a sweep
    uses: str  # a built-in name, or a file as `locations.shorten` gives it
    params: dict[str, Any]
    sweep: dict[str, Any]  # the swept parameters' values in this job
    named: Dependencies  # the files and models that its parameters name
    ranks: int
    nodes: int
    repeats: int
    timeout_s: float
    resources: Resources
    every_gpu: bool = False  # whether it may use more ranks than `ranks`, if there are more GPUs
    command_ranks: int = 0  # the most that its commands' launchers start on a node, if it has any
    arm: dict[str, Any] = {}  # as in its record, if it is one run of an arm with a seed


class Study(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    root: Path
    settings: Settings
    jobs: list[Job]
    presentation: dict[str, dict[str, Any]] = {}  # the author's `names`, `figures` and `tables`

    @property
    def results(self) -> Path:
        return locations.expand(self.settings.results, self.root)

    def file(self, job: Job) -> Path:
        return experiment_file(job.uses, self.root)


def experiment_file(uses: str, root: Path) -> Path:
    is_file = uses.endswith(".py")
    return locations.expand(uses, root) if is_file else locations.EXPERIMENTS / f"{uses}.py"


def make_study(settings: Settings, root: Path, *, is_stored: bool = False) -> Study:
    """Check the settings against the files in `root`, and expand them into jobs.

    With `is_stored`, the study's results are only read and nothing is run. Its claims may then have
    tolerances that a new run would refuse.
    """
    if not is_stored:
        _check_tolerances(settings)
    _check_entry_references(settings)
    _check_traces(settings, root)
    _check_archive_files(settings, root)

    entries = {}
    for name, keys in settings.experiments.items():
        _check_entry_name(name, all_names=list(settings.experiments))
        entries[name] = _parse_entry(name, keys)
    job_count = sum(math.prod(map(len, entry.sweep.values())) for entry in entries.values())
    if job_count > MAX_JOBS:
        raise RigError(
            f"Config: the sweeps make {job_count:,} jobs, and the limit is {MAX_JOBS:,}."
        )

    jobs = []
    for name, entry in entries.items():
        entry_jobs = _expand_entry(name, entry, settings, root)  # checked even if it is not to run
        if not settings.only or name in settings.only:
            jobs += entry_jobs

    # YAML reads 2.10 as a number, although it may be meant as text, such as a version. The checks
    # of the parameters have now found out which it is, so the settings can take their final form.
    claims = [
        claim.model_copy(update={"labels": as_typed(claim.labels)}) for claim in settings.claims
    ]
    settings = settings.model_copy(
        update={
            "experiments": as_used(settings.experiments),
            "models": as_used(settings.models),
            "claims": claims,
        }
    )
    authored = presentation.as_plain_data(settings, root)
    authored = presentation.within(authored, entries={job.name for job in jobs})
    return Study(root=root, settings=settings, jobs=jobs, presentation=authored)


def _check_tolerances(settings: Settings) -> None:
    """Refuse a tolerance so wide that a value of 0 would meet the claim."""
    for index, claim in enumerate(settings.claims):
        if claim.tolerance is not None and claim.tolerance >= 1:
            raise refusal(
                f"claims[{index}].tolerance",
                claim.tolerance,
                f"this would allow {100 * claim.tolerance:g}% either way. Give a fraction of"
                " `value` that is under 1, such as 0.1 for 10%, or give `min` and `max`.",
            )


def _check_entry_references(settings: Settings) -> None:
    """Check that there is something to run, and that `only` and the claims name real entries."""
    names = list(settings.experiments)
    if not names and not settings.traces:
        raise RigError("Config: `experiments` is empty. Add an entry, such as `precision: {}`.")
    for name in settings.only:
        if name not in names:
            raise refusal("only", name, f"no entry has that name. {nearest(name, names)}")

    claim_names = [claim.name for claim in settings.claims]
    for index, claim in enumerate(settings.claims):
        if claim.experiment not in names:
            hint = f"no entry has that name. {nearest(claim.experiment, names)}"
            raise refusal(f"claims[{index}].experiment", claim.experiment, hint)
        if claim_names.count(claim.name) > 1:
            raise refusal(f"claims[{index}].name", claim.name, "two claims have this name.")


def _check_archive_files(settings: Settings, root: Path) -> None:
    for index, name in enumerate(settings.archive.files):
        try:
            existing_data(name, root)
        except ValueError as error:
            raise refusal(f"archive.files[{index}]", name, str(error)) from None


def _check_traces(settings: Settings, root: Path) -> None:
    if settings.traces_against and not settings.traces:
        raise RigError("Config: `traces_against` needs `traces`, the newer ones to compare.")
    for key in ("traces", "traces_against"):
        for index, trace in enumerate(getattr(settings, key)):
            path = locations.expand(trace, root)
            if not path.exists():
                raise refusal(f"{key}[{index}]", trace, f"there is no file or folder {path}.")


def _check_entry_name(name: str, all_names: list[str]) -> None:
    """Refuse a name that cannot be both a folder and a Snakemake target."""
    key = f"experiments.{name}"
    lowercase = name.lower()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:64] or "mine"
        raise RigError(
            f"Config: the name {name!r} in `experiments` is not safe as a folder. "
            f"Use up to 64 letters, digits, _ and -, as in {safe!r}."
        )
    if lowercase in RESERVED_NAMES or lowercase.startswith("torchrig_"):
        raise RigError(
            f"Config: {key}: torchrig has a target or folder of that name. Try my_{lowercase}."
        )
    if [other.lower() for other in all_names].count(lowercase) > 1:
        raise RigError(
            f"Config: {key}: another name differs only in case, and may share its folder."
        )


def _parse_entry(name: str, keys: dict[str, Any]) -> Entry:
    """Validate torchrig's own keys in an entry. The other keys are the experiment's parameters."""
    entry_keys = {key: value for key, value in keys.items() if key in Entry.model_fields}
    try:
        return Entry.model_validate(entry_keys)
    except ValidationError as error:
        raise explain(error, f"experiments.{name}", Entry.keys_at) from None


def _find_experiment(name: str, entry: Entry, root: Path) -> str:
    """Return the built-in experiment or the file that an entry uses."""
    uses = entry.uses or name
    if uses in locations.EXPERIMENT_NAMES:
        return uses
    if not uses.endswith(".py"):
        key = f"experiments.{name}.uses" if entry.uses else f"experiments.{name}"
        hint = f"{nearest(uses, locations.EXPERIMENT_NAMES)} For your own, add `uses: FILE.py`."
        raise refusal(key, uses, f"unknown experiment. {hint}")
    try:
        return existing_file(uses, root)
    except ValueError as error:
        raise refusal(f"experiments.{name}.uses", uses, str(error)) from None


def _expand_entry(name: str, entry: Entry, settings: Settings, root: Path) -> list[Job]:
    keys = settings.experiments[name]
    prefix = f"experiments.{name}"
    uses = _find_experiment(name, entry, root)
    signature = read_signature(experiment_file(uses, root))

    clashes = signature.parameters.keys() & Entry.model_fields
    if clashes:
        raise RigError(f"{uses}: `{min(clashes)}` is one of the rig's keys. Rename that parameter.")
    given_twice = entry.sweep.keys() & sweeps.dotted_keys(keys)
    if given_twice:
        raise RigError(f"Config: {prefix}.{min(given_twice)} is given both alone and in `sweep`.")

    checker = ParameterChecker(signature, root, prefix, settings.models)
    jobs: dict[str, Job] = {}
    for combination in itertools.product(*entry.sweep.values()):
        point = dict(zip(entry.sweep, combination, strict=True))
        point_job = _make_job(name, uses, entry, keys, point, checker)
        runs = _split_by_arms(point_job, checker, settings) if signature.has_arms else [point_job]
        for job in runs:
            if job.key in jobs:
                raise refusal(f"{prefix}.sweep", job.sweep, "this combination comes twice.")
            jobs[job.key] = job
    return list(jobs.values())


def _make_job(
    name: str,
    uses: str,
    entry: Entry,
    keys: dict[str, Any],
    point: dict[str, Any],
    checker: ParameterChecker,
) -> Job:
    """Make the job for one point of a sweep. An entry without a sweep has one empty point.

    `keys` is the whole entry as the config has it, and `entry` holds torchrig's own keys of it.
    """
    swept_entry_keys = {key: point[key] for key in _SWEEPABLE_ENTRY_KEYS if key in point}
    if swept_entry_keys:
        entry = _parse_entry(name, keys | swept_entry_keys | {"sweep": None})

    fixed_params = {key: value for key, value in keys.items() if key not in Entry.model_fields}
    swept_params = {key: value for key, value in point.items() if key not in swept_entry_keys}
    signature = checker.signature
    placeholders = _pop_placeholders(swept_params, fixed_params, checker)
    unchecked_params = sweeps.nest_model_args(fixed_params | swept_params)
    unchecked_params = commands.fill_placeholders(unchecked_params, signature, point)
    suggested_keys = [] if swept_params else list(Entry.model_fields)  # for a misspelled key
    params, named = checker.check(unchecked_params, other_keys=suggested_keys)
    if uses == "forecast":  # it needs a hub model's config, but not its weights
        named.pretrained.clear()

    mesh = params.get("mesh") if signature.has("mesh", "MeshSizes") else None
    if mesh:
        ranks = entry.ranks or Mesh(**mesh).ranks
        _check_mesh(f"{checker.prefix}.mesh", mesh, ranks, uses)
    else:
        compares_strategies = signature.has_arms and params.get("strategies")
        usual_ranks = 2 if compares_strategies else signature.ranks
        ranks = entry.ranks or max(usual_ranks, entry.nodes)
    if ranks % entry.nodes:
        problem = f"must be a multiple of nodes ({entry.nodes})."
        raise refusal(f"{checker.prefix}.ranks", ranks, problem)
    config_fixes_ranks = entry.ranks is not None or entry.nodes != 1 or bool(mesh)

    swept_values = params | placeholders | {"ranks": ranks, "nodes": entry.nodes}
    sweep = sweeps.point_labels(list(point), swept_values)
    return Job(
        name=name,
        key=_job_key(name, sweep),
        uses=uses,
        params=params,
        sweep=sweep,
        named=named,
        ranks=ranks,
        nodes=entry.nodes,
        repeats=entry.repeats,
        timeout_s=entry.timeout_s,
        resources=entry.resources,
        every_gpu=signature.every_gpu and not config_fixes_ranks,
        command_ranks=_command_ranks(params, signature, entry.nodes),
    )


def _pop_placeholders(
    swept_params: dict[str, Any], fixed_params: dict[str, Any], checker: ParameterChecker
) -> dict[str, Any]:
    """Remove from `swept_params` the keys that only fill a `{KEY}` in a command.

    Return the values of those keys, as labels.
    """
    signature = checker.signature
    command_lines = commands.commands_in(fixed_params | swept_params, signature)
    parameters = set(signature.parameters)
    if "commands" in fixed_params and signature.has_arms:
        parameters -= set(arms.NOT_FOR_COMMANDS)

    labels = {}
    for key, value in list(swept_params.items()):
        if key in parameters or sweeps.is_model_arg(key) or not command_lines:
            continue
        if not commands.has_placeholder(command_lines, key):
            if signature.takes_any:  # the key goes to the experiment's `**kwargs`
                continue
            raise RigError(
                f"Config: {checker.prefix}.sweep.{key} is no parameter, and no command has "
                f"{{{key}}} for it to fill. {nearest(key, parameters)}"
            )
        if value is None or isinstance(value, dict | list):
            problem = "a placeholder takes a number or a text."
            raise refusal(f"{checker.prefix}.sweep.{key}", value, problem)
        labels[key] = sweeps.placeholder_label(swept_params.pop(key))
    return labels


def _command_ranks(params: dict[str, Any], signature: Signature, nodes: int) -> int:
    """Return the most ranks that the job's commands start on a node, or 0 if it has no command.

    The commands of `script:` models do not count.
    """
    own_commands = {name: value for name, value in params.items() if signature.has(name, "Command")}
    command_lines = commands.commands_in(own_commands, signature)
    return commands.ranks_per_node(command_lines, nodes) if command_lines else 0


def _job_key(name: str, sweep: dict[str, Any]) -> str:
    return f"{name}/{sweeps.folder_name(sweep)}" if sweep else name


def _check_mesh(key: str, sizes: dict[str, int], ranks: int, uses: str) -> None:
    try:
        Mesh.of(sizes, ranks)
    except ValueError as problem:
        raise refusal(key, sizes, f"it {problem}. Remove `ranks`, or change the mesh.") from None
    axis = _REQUIRED_MESH_AXES.get(uses)
    if axis and sizes.get(axis, 1) < 2:
        raise refusal(key, sizes, f"{uses} needs an `{axis}` of 2 or more.")


def _split_by_arms(job: Job, checker: ParameterChecker, settings: Settings) -> Iterator[Job]:
    """Yield a copy of the job for each arm and seed."""
    prefix = checker.prefix
    if job.repeats > 1:
        problem = "each run is a process already. Add `seeds`."
        raise refusal(f"{prefix}.repeats", job.repeats, problem)

    defaults = checker.signature.defaults | checker.signature.presets.get(settings.preset, {})
    all_runs = arms.runs_of(job.params, defaults, settings.seed, prefix)
    runs = list(itertools.islice(all_runs, MAX_JOBS + 1))  # `seeds` may be a huge number
    if len(runs) > MAX_JOBS:
        raise RigError(f"Config: {prefix}: its arms and seeds make over {MAX_JOBS:,} jobs.")

    for run in runs:
        if run.arm["label"] in job.sweep:
            raise RigError(f"Config: {prefix}: list its arms outside `sweep`.")
        params, named = checker.check(run.params, other_keys=[])
        sweep = job.sweep | run.labels
        yield job.model_copy(
            update={
                "key": _job_key(job.name, sweep),
                "sweep": sweep,
                "arm": run.arm,
                "params": params,
                "named": named,
            }
        )
