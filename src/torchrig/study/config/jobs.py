"""Expands settings into jobs, refusing what could not run."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from torchrig.core import locations
from torchrig.core.errors import RigError, nearest
from torchrig.core.files import digest, from_strict_json
from torchrig.core.signature import read_signature
from torchrig.params import Mesh
from torchrig.study.config import arms, presentation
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
_MODEL_ARG = "model_args."
_OWN_AXES = {"tensor_parallel": "tp", "expert_parallel": "ep", "context_parallel": "cp"}
_SWEPT_BY_RIG = ("ranks", "nodes")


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
    every_gpu: bool = False
    arm: dict[str, Any] = {}  # as in its record, if it is one run of an arm with a seed


class Study(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    root: Path
    settings: Settings
    jobs: list[Job]
    presentation: dict[str, dict[str, Any]] = {}

    @property
    def results(self) -> Path:
        return locations.expand(self.settings.results, self.root)

    def file(self, job: Job) -> Path:
        return experiment_file(job.uses, self.root)


def experiment_file(uses: str, root: Path) -> Path:
    is_file = uses.endswith(".py")
    return locations.expand(uses, root) if is_file else locations.EXPERIMENTS / f"{uses}.py"


def make_study(settings: Settings, root: Path) -> Study:
    names = list(settings.experiments)
    if not names and not settings.traces:
        raise RigError("Config: `experiments` is empty. Add an entry, such as `precision: {}`.")
    for name in settings.only:
        if name not in names:
            raise refusal("only", name, f"no entry has that name. {nearest(name, names)}")
    for index, claim in enumerate(settings.claims):
        if claim.experiment not in names:
            hint = f"no entry has that name. {nearest(claim.experiment, names)}"
            raise refusal(f"claims[{index}].experiment", claim.experiment, hint)
        if [other.name for other in settings.claims].count(claim.name) > 1:
            raise refusal(f"claims[{index}].name", claim.name, "two claims have this name.")
    _check_traces(settings, root)
    for index, name in enumerate(settings.archive.files):
        try:
            existing_data(name, root)
        except ValueError as error:
            raise refusal(f"archive.files[{index}]", name, str(error)) from None
    entries = {name: _entry(name, given, names) for name, given in settings.experiments.items()}
    total = sum(math.prod(map(len, entry.sweep.values())) for entry in entries.values())
    if total > MAX_JOBS:
        raise RigError(f"Config: the sweeps make {total:,} jobs, and the limit is {MAX_JOBS:,}.")
    jobs = [
        job
        for name, entry in entries.items()
        for job in _jobs(name, entry, settings, root)
        if not settings.only or name in settings.only
    ]
    claims = [c.model_copy(update={"labels": as_typed(c.labels)}) for c in settings.claims]
    as_checked = {"experiments": as_used(settings.experiments), "models": as_used(settings.models)}
    checked = settings.model_copy(update=as_checked | {"claims": claims})
    own = presentation.within(presentation.of_settings(checked, root), {job.name for job in jobs})
    return Study(root=root, settings=checked, jobs=jobs, presentation=own)


def _check_traces(settings: Settings, root: Path) -> None:
    if settings.traces_against and not settings.traces:
        raise RigError("Config: `traces_against` needs `traces`, the newer ones to compare.")
    for key in ("traces", "traces_against"):
        for index, trace in enumerate(getattr(settings, key)):
            if not (path := locations.expand(trace, root)).exists():
                raise refusal(f"{key}[{index}]", trace, f"there is no file or folder {path}.")


def _entry(name: str, given: dict[str, Any], names: list[str]) -> Entry:
    key, low = f"experiments.{name}", name.lower()
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:64] or "mine"
        raise RigError(
            f"Config: the name {name!r} in `experiments` is not safe as a folder. "
            f"Use up to 64 letters, digits, _ and -, as in {safe!r}."
        )
    if low in RESERVED_NAMES or low.startswith("torchrig_"):
        raise RigError(
            f"Config: {key}: torchrig has a target or folder of that name. Try my_{low}."
        )
    if [other.lower() for other in names].count(low) > 1:
        raise RigError(
            f"Config: {key}: another name differs only in case, and may share its folder."
        )
    try:
        return Entry.model_validate({k: v for k, v in given.items() if k in Entry.model_fields})
    except ValidationError as error:
        raise explain(error, key, Entry.keys_at) from None


def _uses(name: str, entry: Entry, root: Path) -> str:
    uses, builtins = entry.uses or name, locations.EXPERIMENT_NAMES
    if uses in builtins:
        return uses
    if not uses.endswith(".py"):
        key = f"experiments.{name}" + (".uses" if entry.uses else "")
        hint = f"{nearest(uses, builtins)} For your own, add `uses: FILE.py`."
        raise refusal(key, uses, f"unknown experiment. {hint}")
    try:
        return existing_file(uses, root)
    except ValueError as error:
        raise refusal(f"experiments.{name}.uses", uses, str(error)) from None


def _jobs(name: str, entry: Entry, settings: Settings, root: Path) -> Iterator[Job]:
    given = settings.experiments[name]
    prefix, uses = f"experiments.{name}", _uses(name, entry, root)
    signature = read_signature(experiment_file(uses, root))
    if clash := sorted(signature.parameters.keys() & Entry.model_fields):
        raise RigError(f"{uses}: `{clash[0]}` is one of the rig's keys. Rename that parameter.")
    if twice := sorted(entry.sweep.keys() & _dotted_keys(given)):
        raise RigError(f"Config: {prefix}.{twice[0]} is given both alone and in `sweep`.")
    fixed = {key: value for key, value in given.items() if key not in Entry.model_fields}
    checker, seen = ParameterChecker(signature, root, prefix, settings.models), set()
    for combination in itertools.product(*entry.sweep.values()):
        point = dict(zip(entry.sweep, combination, strict=True))
        by_rig = {key: point.pop(key) for key in _SWEPT_BY_RIG if key in point}
        own = _entry(name, given | by_rig | {"sweep": None}, [name]) if by_rig else entry
        params, named = checker.check(
            _nested(fixed | point), [] if point else list(Entry.model_fields)
        )
        if uses == "forecast":  # it needs a hub model's config alone
            named.pretrained.clear()
        usual_ranks = 2 if signature.has_arms and params.get("strategies") else signature.ranks
        mesh = params.get("mesh") if signature.has("mesh", "MeshSizes") else None
        ranks = own.ranks or (Mesh(**mesh).ranks if mesh else max(usual_ranks, own.nodes))
        if mesh:
            _check_mesh(f"{prefix}.mesh", mesh, ranks, uses)
        if ranks % own.nodes:
            raise refusal(f"{prefix}.ranks", ranks, f"must be a multiple of nodes ({own.nodes}).")
        sweep = _labels(list(entry.sweep), params | {"ranks": ranks, "nodes": own.nodes})
        job = Job(
            name=name,
            key=f"{name}/{_folder(sweep)}" if sweep else name,
            uses=uses,
            params=params,
            sweep=sweep,
            named=named,
            ranks=ranks,
            nodes=own.nodes,
            repeats=own.repeats,
            timeout_s=own.timeout_s,
            resources=own.resources,
            every_gpu=signature.every_gpu and own.ranks is None and own.nodes == 1 and not mesh,
        )
        for each in _runs_of_arms(job, checker, settings) if signature.has_arms else [job]:
            if each.key in seen:
                raise refusal(f"{prefix}.sweep", each.sweep, "this combination comes twice.")
            seen.add(each.key)
            yield each


def _check_mesh(key: str, sizes: dict[str, int], ranks: int, uses: str) -> None:
    try:
        Mesh.of(sizes, ranks)
    except ValueError as problem:
        raise refusal(key, sizes, f"it {problem}. Remove `ranks`, or change the mesh.") from None
    if (axis := _OWN_AXES.get(uses)) and sizes.get(axis, 1) < 2:
        raise refusal(key, sizes, f"{uses} needs an `{axis}` of 2 or more.")


def _runs_of_arms(job: Job, checker: ParameterChecker, settings: Settings) -> Iterator[Job]:
    signature, prefix = checker.signature, checker.prefix
    if job.repeats > 1:
        raise refusal(
            f"{prefix}.repeats", job.repeats, "each run is a process already. Add `seeds`."
        )
    defaults = signature.defaults | signature.presets.get(settings.preset, {})
    every_run = arms.runs_of(job.params, defaults, settings.seed, prefix)
    if len(runs := list(itertools.islice(every_run, MAX_JOBS + 1))) > MAX_JOBS:
        raise RigError(f"Config: {prefix}: its arms and seeds make over {MAX_JOBS:,} jobs.")
    for run in runs:
        if run.arm["label"] in job.sweep:
            raise RigError(f"Config: {prefix}: list its arms outside `sweep`.")
        params, named = checker.check(run.params, [])
        sweep = job.sweep | run.labels
        own = {"key": f"{job.name}/{_folder(sweep)}", "sweep": sweep, "arm": run.arm}
        yield job.model_copy(update=own | {"params": params, "named": named})


def _dotted_keys(given: dict[str, Any]) -> set[str]:
    model_args = given.get("model_args")
    inner = model_args if isinstance(model_args, dict) else {}
    return {*given, *(f"{_MODEL_ARG}{name}" for name in inner)}


def _nested(params: dict[str, Any]) -> dict[str, Any]:
    """Move each `model_args.NAME` key into the `model_args` mapping."""
    nested = {key: value for key, value in params.items() if not str(key).startswith(_MODEL_ARG)}
    for key in [key for key in params if key not in nested]:
        if isinstance(others := nested.get("model_args") or {}, dict):
            nested["model_args"] = others | {key.removeprefix(_MODEL_ARG): params[key]}
    return nested


def _labels(swept: list[str], params: dict[str, Any]) -> dict[str, Any]:
    """Turn a sweep point's values into labels.

    `model_args.NAME` is shortened to NAME, unless a swept parameter has that name.
    """
    labels = {}
    for key in swept:
        name = key.removeprefix(_MODEL_ARG)
        if name == key:
            labels[key] = _scalar(params.get(key))
        else:
            labels[key if name in swept else name] = _scalar(params["model_args"][name])
    return labels


def _scalar(value: Any) -> Any:
    value = from_strict_json(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict) and list(value) == ["name"]:  # an optimizer with no options
        return value["name"]
    if isinstance(value, list):
        return _scalar(value[0]) if len(value) == 1 else ", ".join(map(str, value))
    return value if isinstance(value, bool | int | float | str) else str(value)


def _folder(point: dict[str, Any]) -> str:
    """Name a sweep point's folder from its values alone, so that adding a point moves no other."""
    text = "+".join(f"{key}={value}" for key, value in sorted(point.items()))
    safe = re.sub(r"[^a-z0-9_.=+-]", "_", text.lower())[:80]
    return safe if safe == text else f"{safe}-{digest(point)[:8]}"
