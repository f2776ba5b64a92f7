"""Tells the user's files from those of the system, of installed packages and of known caches."""

import getpass
import os
import re
import tempfile
from functools import cache
from pathlib import Path

from torchrig.core import locations, temporary_folders
from torchrig.core.files import is_within

_SYSTEM = (
    *("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/proc", "/sbin"),
    *("/snap", "/sys", "/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/usr/sbin", "/usr/share", "/usr/local/bin", "/usr/local/lib", "/usr/local/nvidia"),
    *("/usr/local/sbin", "/var/cache", "/var/lib/sss", "/var/run"),
)
_MORE_OF_THE_SYSTEM = re.compile(
    r"/usr/local/cuda|/opt/(rocm|intel|nvidia)|/(dev(?!/shm)|run(?!/media))(/|$)"
)
_TOOLS_AT_HOME = (
    *(".cache/fontconfig", ".cache/matplotlib", ".cache/pip", ".cache/uv", ".conda"),
    *(".config/git", ".fonts", ".local/share/fonts", ".pyenv", ".terminfo"),
)
_STATE = re.compile(
    r"\.git|\.snakemake|__pycache__|python3\.\d+t?|(site|dist)-packages|.*\.(dist|egg)-info"
)
_PARTS_OF_AN_INSTALLATION = {"bin", "etc", "include", "lib", "lib64", "libexec", "share", "ssl"}

# Each cache has a variable that moves it, and a usual place.
_CACHES = {
    "CCACHE_DIR": "{XDG_CACHE_HOME}/ccache",
    "CUDA_CACHE_PATH": "~/.nv",
    "HF_DATASETS_CACHE": "{HF_HOME}/datasets",
    "HF_HUB_CACHE": "{HF_HOME}/hub",
    "HF_MODULES_CACHE": "{HF_HOME}/modules",
    "HF_XET_CACHE": "{HF_HOME}/xet",
    "MIOPEN_CUSTOM_CACHE_DIR": "{XDG_CACHE_HOME}/miopen",
    "PYTORCH_KERNEL_CACHE_PATH": "{XDG_CACHE_HOME}/torch/kernels",
    "TORCH_EXTENSIONS_DIR": "{XDG_CACHE_HOME}/torch_extensions",
    "TORCH_HUB": "{TORCH_HOME}/hub",
    "TRITON_CACHE_DIR": "~/.triton",
}
# Such as `hf`, `.cache`, `hf_home` and `triton-cache`, but not `rlhf` or `hf-runs`.
_NAME_OF_A_CACHE = re.compile(
    r"\.?((c?cache|hf|hugging[-_]?face|hub|triton|inductor|torch[-_]extensions)"
    r"|((hf|hugging[-_]?face|torch|triton|(torch)?inductor|cuda|datasets?|models?|hub)[-_]?)+"
    r"(cache|home|hub|datasets)|torchinductor_[\w.@-]+)",
    re.IGNORECASE,
)


def is_users(path: str, study: str) -> bool:
    """Say whether a file is the user's, so that a result may depend on it.

    The versions of packages and the revisions of hub models stand for the other files.
    """
    folder, name = os.path.split(path)
    if name in ("pyvenv.cfg", ".gitconfig", temporary_folders.LOCK):
        return False
    if folder == f"{study}/bin" and re.fullmatch(r"python[\d.]*", name):
        return False
    if folder == str(locations.EXPERIMENTS) and name.endswith(".py"):
        return False  # torchrig reads all of these to list its experiments
    return _holds_users_files(folder, study)


@cache
def _holds_users_files(folder: str, study: str) -> bool:
    ours = (str(locations.PACKAGE), *known_caches(study))
    if any(map(_STATE.fullmatch, Path(folder).parts)) or _is_within_any(folder, ours):
        return False
    tools = tuple(os.path.expanduser(f"~/{name}") for name in _TOOLS_AT_HOME)
    is_of_the_system = _is_within_any(folder, _SYSTEM + tools) or _MORE_OF_THE_SYSTEM.match(folder)
    if is_of_the_system and not is_within(folder, study):
        return False
    # After `python -m venv .`, the study's own bin/ and etc/ are still the user's.
    above = [each for each in (Path(folder), *Path(folder).parents) if str(each.parent) != study]
    return not any(map(_is_part_of_an_installation, above))


@cache
def _is_part_of_an_installation(folder: Path) -> bool:
    """Whether this is, for example, the `lib` of a virtual or a conda environment."""
    if folder.name not in _PARTS_OF_AN_INSTALLATION or folder.parent == Path("/"):
        return False  # a cluster's /share holds data
    return any(folder.parent.glob("lib/python3*"))


@cache
def known_caches(study: str) -> tuple[str, ...]:
    """The folders of compilers and hubs, which hold nothing that cannot be made again.

    People point these variables at folders that hold their checkpoints too, such as /scratch/me.
    So a variable counts only if its folder is named like a cache, and does not hold the study.
    """

    def from_variable(variable: str, usual: str) -> str:
        given = os.environ.get(variable, "")
        return given if _NAME_OF_A_CACHE.fullmatch(Path(given).name) else usual

    homes = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or "~/.cache"}
    homes["HF_HOME"] = from_variable("HF_HOME", "{XDG_CACHE_HOME}/huggingface".format(**homes))
    homes["TORCH_HOME"] = os.environ.get("TORCH_HOME") or "{XDG_CACHE_HOME}/torch".format(**homes)
    folders = [from_variable(name, usual.format(**homes)) for name, usual in _CACHES.items()]
    folders.append(from_variable("TORCHINDUCTOR_CACHE_DIR", usual_inductor_cache()))
    real = (os.path.realpath(os.path.expanduser(folder)) for folder in folders)
    home = os.path.realpath(os.path.expanduser("~"))
    return tuple(each for each in real if not (is_within(study, each) or is_within(home, each)))


def usual_inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return f"{tempfile.gettempdir()}/torchinductor_{user}"


def _is_within_any(path: str, folders: tuple[str, ...]) -> bool:
    return any(is_within(path, folder) for folder in folders)
