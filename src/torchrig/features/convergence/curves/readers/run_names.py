"""Works out a run's group and seed from its name, which is a path such as `fp8/seed3`.

A place is the path that a log or a run is named after. A stem is what is left of a run's own name
without its seed or number, such as `gpt` for `gpt_seed1`. docs/convergence.md has examples of names
and their groups.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from torchrig.features.convergence.curves import metric_names
from torchrig.features.convergence.curves.readers.columns import SETTING_NAMES

Name = tuple[str, ...]  # the parts of a path

_SEPARATORS = "-_ .,/"
_SEED = re.compile(r"[-_ .,(]*seed[-_= ]?(\d+)\)?", re.IGNORECASE)
# A number that counts runs, as in `fp8_s1`, `trial-2`, `run3`, or just `4`.
_RUN_NUMBER = re.compile(
    r"(^|[-_ .]+)(s|rep|repeat|trial|fold)[-_= ]?\d+$|[-_ .]*run[-_= ]?\d+$|^\d+$", re.IGNORECASE
)
_FINAL_NUMBER = re.compile(r"(?P<stem>.*?)[-_ .]+(?P<number>\d+)")
# A name that ends in a fraction, such as `1e-4`, `2.5` or `0p1`, or that has a `=` anywhere.
_FRACTION = re.compile(r"\d[eE][-_]?\d+$|(?<![A-Za-z\d])\d+\.\d+$|(?<!\d)0[._p]\d+$|=")
# A well-known setting with its value, such as `lr3` or `batch_64`.
_NAMED_VALUE = re.compile(rf"(?<![a-z\d])({SETTING_NAMES.pattern})[-_ ]?\d", re.IGNORECASE)
_FAVOURITE_SEEDS = {42, 123, 1234, 1337}
# Names that loggers give to every run's files and folders.
_GENERIC = re.compile(
    r"lightning_logs|csv_logs|tb_logs|logs?|runs|tb|tensorboard|csv|metrics|results|summary|history"
    r"|progress|outputs?|stdout|stderr|scalars|(train|trainer|training)[-_]log|train|training|files|wandb"
    r"|checkpoint-\w+|(last|best)[-_]checkpoint",
    re.IGNORECASE,
)
# What a logger adds for each launch: Lightning's version, or a time.
_STAMP = re.compile(
    r"^version_\d+$|^\d{10}\.\d+$|^slurm-\d+$|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d(_[^_]+)?"
    r"|^(offline-)?run-\d{8}_\d{6}-\w+$"
    r"|20\d\d-?\d\d-?\d\d([-_T ]\d\d[-:_]?\d\d([-:_]?\d\d)?)?(?!\d)|^\d\d-\d\d-\d\d$"
)
_CONTINUATION = re.compile(r"(^|[-_.])(part|resumed?|restart|attempt)[-_]?\d*$", re.IGNORECASE)


def separate_split(name: str) -> tuple[str, str | None]:
    """Return `seed1` and `val` for `seed1_validation`."""
    last_word = re.split(r"[-_ .]", name)[-1]
    split = metric_names.SPLIT_BY_WORD.get(last_word.lower())
    rest = name.removesuffix(last_word).rstrip(_SEPARATORS)
    if split and (not rest or is_name_of_run(rest)):
        return rest, split
    return name, None


def separate_metric(name: str) -> tuple[str, str]:
    """Return `fp8_seed1` and `val_loss` for `fp8_seed1_val_loss` or `val_loss/fp8_seed1`."""
    run_words: list[str] = []
    metric_words: list[str] = []
    for word in re.findall(r"[^-_ /]+[-_ /]*", name):
        is_of_metric = metric_names.direction(word) or metric_names.split_of(word)
        (metric_words if is_of_metric else run_words).append(word)
    metric = "".join(metric_words).rstrip(_SEPARATORS)
    if not metric_names.direction(metric) or not metric_names.direction(name):
        return name, metric_names.UNNAMED
    return "".join(run_words).rstrip(_SEPARATORS), metric


def seed_in(name: Name) -> str | None:
    seeds = _SEED.findall("/".join(name))
    return seeds[-1] if seeds else None


def is_name_of_run(text: str) -> bool:
    """Whether it has a seed, or ends in a number that may count runs."""
    if _SEED.search(text) or _RUN_NUMBER.search(text):
        return True
    return bool(_FINAL_NUMBER.fullmatch(text)) and not _is_setting(text) and not _is_metric(text)


def _is_metric(text: str) -> bool:
    return metric_names.direction(text) is not None


def _is_setting(text: str) -> bool:
    """Whether it ends in a setting's value, as `wd_1e_4`, `lr0.1` and `rank_8` do."""
    match = re.search(r"([A-Za-z]+)[-_ ]?\d+$", text)
    return bool(_FRACTION.search(text) or (match and SETTING_NAMES.fullmatch(match[1])))


def run_places(places: Collection[Path]) -> dict[Path, Path]:
    """Map each log's place to its run's, so that the logs of one run get the same place."""
    trimmed = {place: _trim(place) for place in places}
    # These are named by a folder alone, as in `seed1/metrics.csv`.
    run_folders = {place for place in trimmed.values() if place.is_dir()}

    result = {}
    for original, place in trimmed.items():
        unstamped = place
        while _STAMP.fullmatch(unstamped.name):
            unstamped = _trim(unstamped.parent)
        if unstamped in run_folders or is_name_of_run(unstamped.name):
            place = unstamped  # it was launched again to resume it
        elif place.parent in run_folders and is_name_of_run(place.parent.name):
            # A file in a run's folder belongs to that run, unless it is named as a run itself.
            may_be_own_run = place.is_dir() or is_name_of_run(place.name)
            place = place if may_be_own_run else place.parent
        result[original] = place
    return result


def _trim(place: Path) -> Path:
    """Drop an ending such as `_resumed`, and then the names that every run has, such as `logs`."""
    place = place.parent / _CONTINUATION.sub("", place.name)
    while _GENERIC.fullmatch(place.name):
        place = place.parent
    return place


def find_groups(names: Collection[Name]) -> dict[Name, str]:
    """Return each run's group, which is empty if the name holds nothing but a seed or a number."""
    divided = {name: _folders_and_stem(name, names) for name in names}
    stems_by_folder = defaultdict(set)
    for folder, stem in divided.values():
        stems_by_folder[folder].add(stem)

    groups = {}
    for name, (folder, stem) in divided.items():
        # `fp8/gpt_seed1` is in `fp8`, unless that folder also holds something like `mlp_seed1`.
        needs_stem = not folder or len(stems_by_folder[folder]) > 1
        groups[name] = "/".join(filter(None, [*folder, stem if needs_stem else ""]))
    return groups


def _folders_and_stem(name: Name, all_names: Collection[Name]) -> tuple[Name, str]:
    """Return the folders of a run's group, and what its own name adds besides a seed or number."""
    seeded_parts = [index for index, part in enumerate(name) if _SEED.search(part)]
    if seeded_parts:
        return _divide_at_seed(name, seeded_parts[-1], all_names)
    return _divide_without_seed(name, all_names)


def _divide_at_seed(name: Name, index: int, all_names: Collection[Name]) -> tuple[Name, str]:
    """Return the folders and the stem of a name that has its seed in the part at `index`."""
    stem = _without_stamp(_SEED.sub("", name[index]))
    below_seed = name[index + 1 :]
    with_this_seed = [other for other in all_names if other[: index + 1] == name[: index + 1]]
    starts_with_bare_seed = index == 0 and not stem
    if len(with_this_seed) > 1 or starts_with_bare_seed:  # the group follows, as in `seed1/fp8`
        stem = "/".join(filter(None, [stem, *map(_without_stamp, below_seed)]))
    return name[:index], stem


def _divide_without_seed(name: Name, all_names: Collection[Name]) -> tuple[Name, str]:
    """Return the folders and the stem of a name that has no seed.

    A final number is dropped from the stem if it counts runs, and kept if it may be a setting.
    """
    folder = name[:-1]
    leaf = _without_stamp(name[-1])
    while not leaf and folder and (_GENERIC.fullmatch(folder[-1]) or _STAMP.fullmatch(folder[-1])):
        folder = folder[:-1]
    if _RUN_NUMBER.search(leaf):
        return folder, _RUN_NUMBER.sub("", leaf)
    if _is_setting(leaf):
        return folder, leaf

    numbered = _FINAL_NUMBER.fullmatch(leaf)
    # In a group's folder any name will do for a run, unless it spells out a setting.
    own_stem = "" if folder and not _NAMED_VALUE.search(leaf) else leaf
    if not numbered:
        return folder, own_stem

    numbers = set()  # of the runs in this folder whose names differ only in their final number
    for other in all_names:
        sibling = _FINAL_NUMBER.fullmatch(_without_stamp(other[-1]))
        if sibling and other[:-1] == name[:-1] and sibling["stem"] == numbered["stem"]:
            numbers.add(int(sibling["number"]))
    if folder and len(numbers) == 1:  # a name that wandb made up, such as `brisk-lake-17`
        return folder, own_stem
    return folder, numbered["stem"] if _look_like_run_numbers(numbers) else leaf


def _without_stamp(text: str) -> str:
    return _STAMP.sub("", text).strip(_SEPARATORS)


def _look_like_run_numbers(numbers: set[int]) -> bool:
    """Whether these look like seeds or job numbers, and not like sizes such as 18 and 50."""
    is_consecutive = max(numbers) - min(numbers) == len(numbers) - 1
    is_doubling = all(number.bit_count() == 1 for number in numbers)
    is_small_or_huge = max(numbers) < 10 or min(numbers) > 100_000
    has_favourite = bool(numbers & _FAVOURITE_SEEDS)
    return is_consecutive or has_favourite or (is_small_or_huge and not is_doubling)
