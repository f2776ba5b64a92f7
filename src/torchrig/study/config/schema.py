"""The config's keys. docs/reference.md is generated from these classes."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from torchrig.core.errors import RigError, compile_pattern
from torchrig.core.secret_values import Secrets
from torchrig.core.spec import PRESETS
from torchrig.params import DTYPES
from torchrig.study.config.secrets import with_placeholders
from torchrig.study.config.values import (
    Count,
    Float,
    Positive,
    Size,
    Text,
    Words,
    as_typed,
    comma_listed,
    listed,
    one_of,
)

RUNTIMES = ("auto", "docker", "podman", "apptainer", "singularity", "host")


class ConfigSection(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="constants"
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        # An unknown key stays even if it is empty, so that it is refused.
        return {
            key: value
            for key, value in section.items()
            if value is not None or key not in cls.model_fields
        }

    @classmethod
    def keys_at(cls, location: tuple[Any, ...]) -> Iterable[str]:
        """List the valid keys at one of pydantic's error locations, such as ("claims", 0)."""
        if not location:
            return cls.model_fields
        if isinstance(location[0], int):  # an index into a list of sections
            return cls.keys_at(location[1:])

        annotation: Any = cls.model_fields[location[0]].annotation
        if get_origin(annotation) is dict:  # the next step is a name that the user chose
            return get_args(annotation)[1].keys_at(location[2:])
        item_types = get_args(annotation)  # the key holds either a list of sections, or one
        section: type[ConfigSection] = item_types[0] if item_types else annotation
        return section.keys_at(location[1:])


def _cuda_version(value: Any) -> Any:
    word = str(value).strip().lower()
    spellings = {"13": "13.0", "cu130": "13.0", "cu126": "12.6"}
    return one_of(("auto", "13.0", "12.6"))(spellings.get(word, word))


class Container(ConfigSection):
    image: Text | None = None
    """An image with PyTorch to use instead of ours; a `.sif` file for Apptainer. With
    `base_image`, it is the name under which ours is built."""
    base_image: Text | None = None
    """Build on this Debian or Ubuntu image instead of the pinned CUDA one."""
    cuda: Annotated[str, BeforeValidator(_cuda_version)] = "auto"
    """Our image's build of PyTorch: `13.0`, or `12.6` for a V100 or a driver before 580. `auto`
    suits the GPUs of the machine that builds or runs it."""
    packages: Words = []
    """Extra pip requirements for our image, such as `timm==1.0.22`."""
    build_args: Words = []
    """Passed to the engine's `build`, word for word."""
    run_args: Words = []
    """Passed to the engine's `run`, word for word."""


class Resources(ConfigSection):
    cpus: Size | None = None
    """CPUs per node. Locally, the most cores that the job uses. Under Slurm the default is 4 for
    each GPU, or 4 with none, but at most what a node has, and at least one for each rank."""
    gpus: Count | None = None
    """GPUs per node under Slurm. If `device` is `cuda`, the default is one for each rank of the job
    or of its commands. Otherwise it is none."""
    gpu_type: Text | None = None
    """Slurm's name for the kind of GPU, such as `a100`."""
    mem_mb: Size = 16000
    """Memory per node under Slurm. Unless this is given, a profile's own default wins. Failing
    that, the job gets this much for each GPU, as far as a node has it."""
    runtime: Size | None = None
    """Slurm's time limit in minutes. The default is `timeout_s` plus five minutes."""
    partition: Text | None = None
    """Slurm's partition."""
    account: Text | None = None
    """Slurm's account."""


class Entry(ConfigSection):
    """torchrig's own keys in an entry of `experiments`."""

    uses: Text | None = None
    """A built-in experiment or a `.py` file. The default is the entry's name."""
    ranks: Size | None = None
    """The most ranks that the job gets. The default is the file's `RANKS`, or 1."""
    nodes: Size = 1
    """Hosts to spread the ranks over."""
    repeats: Size = 1
    """Fresh processes to run in. Intervals then include the spread between them."""
    sweep: dict[str, Annotated[list[Any], BeforeValidator(listed), Field(min_length=1)]] = {}
    """Lists of values for parameters, `model_args.NAME`, `ranks`, `nodes`, or a command's
    `{KEY}`. Each combination is one job."""
    resources: Resources = Resources()
    """The CPUs, GPUs, memory and time that the job requests."""
    timeout_s: Positive = 3600.0
    """The job is stopped, and counts as crashed, after this long."""


_VERDICTS = ("better", "worse", "equivalent", "undecided", "faster", "slower", "same")
Verdicts = Annotated[
    list[Annotated[str, BeforeValidator(one_of(_VERDICTS))]],
    BeforeValidator(comma_listed),
    Field(min_length=1),
]


class Claim(ConfigSection):
    name: Text
    """How the report and the paper refer to it."""
    experiment: Text
    """An entry's name."""
    metric: Text
    """A row's metric, as in `summary.csv`. With `verdict`, the default is `loss_difference`."""
    labels: dict[str, Any] = {}
    """Enough labels to pick exactly one row."""
    min: Float | None = None
    """The value is at least this."""
    max: Float | None = None
    """The value is at most this."""
    value: Float | None = None
    """The value is this, within `tolerance`."""
    tolerance: Annotated[Float, Field(ge=0)] | None = None
    """A fraction of `value`, under 1: 0.1 allows 10% either way."""
    verdict: Verdicts | None = None
    """The row's verdict is this one, or one of a list, as in `[equivalent, better]` or `faster`."""

    @model_validator(mode="before")
    @classmethod
    def _verdict_is_of_the_loss(cls, claim: Any) -> Any:
        if isinstance(claim, dict) and claim.get("verdict") and not claim.get("metric"):
            return claim | {"metric": "loss_difference"}
        return claim

    @model_validator(mode="after")
    def _has_one_test(self) -> Self:
        has_bounds = self.min is not None or self.max is not None
        has_value = self.value is not None
        has_tolerance = self.tolerance is not None
        tests = [has_bounds, has_value, self.verdict is not None]
        if has_value != has_tolerance or tests.count(True) != 1:
            raise ValueError("needs `min` or `max`, or else `value` with `tolerance`, or `verdict`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("has a `min` above its `max`")
        return self


def _figure_kind(value: Any) -> Any:
    word = re.sub(r"[ _-]", "", str(value)).removesuffix("s")
    return one_of(("line", "bar", "scatter", "heatmap"))(word)


def _width_in_columns(value: Any) -> Any:
    words = {"one": 1, "single": 1, "two": 2, "double": 2}
    return one_of((1, 2))(words.get(str(value), value))


def _printed_names(value: Any) -> Any:
    """Turn boolean keys into text, since YAML reads a key such as `no` as a boolean."""
    if not isinstance(value, dict):
        return value
    return {str(key) if isinstance(key, bool) else key: name for key, name in value.items()}


Names = Annotated[dict[Text, Text], BeforeValidator(_printed_names)]
Labels = Annotated[dict[Text, Any], BeforeValidator(as_typed)]
Scale = Annotated[str, BeforeValidator(one_of(("linear", "log")))]


class RowSelection(ConfigSection):
    """The keys that a figure and a table share."""

    experiment: Annotated[Words, Field(min_length=1)]
    """An entry's name, or a list to join, whose rows then have the label `experiment`."""
    where: Labels = {}
    """Labels that the rows must have. A list allows several, in that order, and null none."""
    baseline: Labels = {}
    """Labels of the row that each value is divided by, as in `{model: baseline}`."""
    names: Names = {}
    """Printed names for this figure or table only."""
    caption: Text | None = None
    """Replaces the generated caption. The hardware and any warning still follow it."""
    width: Annotated[int, BeforeValidator(_width_in_columns)] = 1
    """Its width in the paper's columns: 1 or 2."""

    @model_validator(mode="before")
    @classmethod
    def _baseline_by_value(cls, spec: Any) -> Any:
        """Expand `baseline: ours` to `{LABEL: ours}`, with the label of the series or rows."""
        if not isinstance(spec, dict) or isinstance(spec.get("baseline"), dict | list | None):
            return spec
        labels = listed(spec.get("series") or spec.get("rows") or spec.get("x"))
        if len(labels) != 1:
            return spec
        return spec | {"baseline": {labels[0]: spec["baseline"]}}


class FigureSpec(RowSelection):
    metric: Text
    """The rows' metric: the y axis, or a heat map's colour."""
    x: Text
    """A label. For a scatter plot it may be a second metric."""
    series: Words = []
    """Labels that tell lines or bars apart, or that name a heat map's lines."""
    kind: Annotated[str, BeforeValidator(_figure_kind)] | None = None
    """`line`, `bar`, `scatter` or `heatmap`. The default is `line` if x is numeric, else `bar`."""
    x_scale: Scale | None = None
    """`linear` or `log`. By default a wide range is `log`."""
    y_scale: Scale | None = None
    """`linear` or `log`, for the metric."""


class TableSpec(RowSelection):
    metrics: Annotated[Words, Field(min_length=1)]
    """Each gets a column, or a group of them."""
    rows: Words = []
    """Labels that name a line."""
    columns: Words = []
    """Labels whose values each get a column."""
    bold: bool = False
    """Set each column's best in bold, with those that are not clearly behind it."""
    intervals: bool = True
    """Print each value's interval."""


class Archive(ConfigSection):
    title: Text = "PyTorch experiments run with torchrig"
    """The title in the citation metadata."""
    authors: Words = []
    """Each as `Family, Given`."""
    license: Text = "CC-BY-4.0"
    """The SPDX name of the results' licence."""
    files: Words = []
    """Further files and folders to hold, such as data, or code from outside the study."""
    save_image: bool = False
    """Also save the container image, beside the zip."""


def _as_definition(value: Any) -> Any:
    """Expand a model's short form, `name: USES`, and let an empty one use its name."""
    if isinstance(value, str):
        return {"uses": value}
    return value or {}


def _check_patterns(texts: list[str]) -> list[str]:
    for text in texts:
        try:
            compile_pattern(text)
        except RigError as error:
            raise ValueError(str(error)) from None  # so that pydantic names the key
    return texts


def _rates_by_dtype(value: Any) -> Any:
    if not isinstance(value, dict):
        raise ValueError("must give TFLOP/s for each dtype, as in {bfloat16: 989, float32: 67}")
    rates = {}
    for word, rate in value.items():
        try:
            dtype = one_of(tuple(DTYPES))(word)
        except ValueError as error:
            raise ValueError(f"the dtype {word!r} {error}") from None
        if dtype in rates:
            raise ValueError(f"states {dtype} twice")
        rates[dtype] = rate
    return rates


def _check_tflops(rate: float) -> float:
    if rate > 1e5:
        raise ValueError("is more than any device reaches. The unit is TFLOP/s, for one device")
    return rate


PeakRates = Annotated[
    dict[str, Annotated[Positive, AfterValidator(_check_tflops)]], BeforeValidator(_rates_by_dtype)
]


class Settings(ConfigSection):
    preset: Annotated[str, BeforeValidator(one_of(("auto", *PRESETS)))] = "auto"
    """Sizes: `smoke`, `quick` or `full`. `auto` is `quick` on a CPU and `full` elsewhere."""
    device: Annotated[str, BeforeValidator(lambda text: str(text).strip().lower())] = "auto"
    """A torch device type, such as `cpu` or `cuda`. `auto` takes the accelerator, if any."""
    runtime: Annotated[str, BeforeValidator(one_of(RUNTIMES))] = "auto"
    """`docker`, `podman`, `apptainer`, `singularity` or `host`. A named one never falls back."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """Seeds weights, data and the order of timed variants."""
    threads: Size | None = None
    """The most cores to use. The default is all that affinity and cgroup quotas allow."""
    peak_tflops: PeakRates = {}
    """One device's dense peak in TFLOP/s by dtype, as in `{bfloat16: 989}`. MFU and every percent
    of peak use it in place of the datasheet's or a measured one."""
    results: Annotated[Text, Field(min_length=1)] = "results"
    """The folder for all outputs."""
    container: Container = Container()
    """The image, and options for the engine."""
    models: dict[Text, Annotated[dict[str, Any], BeforeValidator(_as_definition)]] = {}
    """Names for models, which become the `model` label. Each has `uses`, which defaults to its
    name, and other keys go to the model's function."""
    experiments: dict[Text, dict[str, Any]] = {}
    """Exactly these run. Keys that are not torchrig's own go to the experiment."""
    only: Annotated[list[Text], BeforeValidator(comma_listed)] = []
    """Narrows `experiments`, as in `--config only=a,b`."""
    traces: Words = []
    """Profiler traces from elsewhere, as files or folders, to analyse in the report."""
    traces_against: Words = []
    """An older trace or job. The report says why the step time in `traces` differs."""
    communication_kernels: Annotated[Words, AfterValidator(_check_patterns)] = []
    """Regular expressions for the names of further kernels that are communication."""
    claims: Annotated[list[Claim], BeforeValidator(listed)] = []
    """A paper's claims, each judged from one row."""
    names: Names = {}
    """Printed names for labels, their values and metrics. Figures and tables follow this order."""
    figures: dict[Text, FigureSpec] = {}
    """Your own figures, by the names of their files."""
    tables: dict[Text, TableSpec] = {}
    """Your own tables, by the names of their files."""
    archive: Archive = Archive()
    """The archive's metadata."""
    hosts: Annotated[list[Text], BeforeValidator(comma_listed)] = []
    """Addresses for `nodes` outside Slurm. The first hosts the rendezvous."""
    launcher: Words = ["ssh", "-o", "BatchMode=yes", "{host}"]
    """The command that starts a worker on one of `hosts`. The worker's shell command is appended
    as one word."""
    secrets: dict[Text, Text] = {}
    """Values for `{secret:NAME}`, which otherwise come from the environment. A secret that stands
    anywhere else in the config is moved here, and this key is never stored."""

    @model_validator(mode="before")
    @classmethod
    def _set_secrets_apart(cls, config: Any) -> Any:
        return with_placeholders(config) if isinstance(config, dict) else config

    def revealed(self, words: list[str]) -> list[str]:
        """Put the secrets back into the words of a command that is about to run."""
        return list(Secrets(self.secrets).revealed(words))
