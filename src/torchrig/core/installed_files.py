"""Tells the user's files from those of the system, of installed packages and of known caches.

This is asked for every file that a job opens, so the answer for each folder is cached.
"""

import getpass
import os
import re
import tempfile
from functools import cache
from pathlib import Path

from torchrig.core import locations, temporary_folders
from torchrig.core.files import is_within

_SYSTEM_FOLDERS = (
    "/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/proc", "/sbin", "/snap", "/sys",
    "/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/sbin", "/usr/share",
    "/usr/local/bin", "/usr/local/lib", "/usr/local/nvidia", "/usr/local/sbin",
    "/var/cache", "/var/lib/sss", "/var/run",
)  # fmt: skip
_SYSTEM_PATTERN = re.compile(
    r"/usr/local/cuda|/opt/(rocm|intel|nvidia)|/(dev(?!/shm)|run(?!/media))(/|$)"
)
_TOOLS_AT_HOME = (
    ".cache/fontconfig", ".cache/matplotlib", ".cache/pip", ".cache/uv", ".conda", ".config/git",
    ".fonts", ".local/share/fonts", ".pyenv", ".terminfo",
)  # fmt: skip
# Nothing under a folder of such a name is the user's, wherever it lies.
_TOOL_FOLDER_NAME = re.compile(
    r"\.git|\.snakemake|__pycache__|python3\.\d+t?|(site|dist)-packages|.*\.(dist|egg)-info"
)
_PARTS_OF_AN_INSTALLATION = {"bin", "etc", "include", "lib", "lib64", "libexec", "share", "ssl"}

# Each cache's usual folder, by the environment variable that moves it.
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
        return False  # the interpreter, after `python -m venv .` in the study
    if folder == str(locations.EXPERIMENTS) and name.endswith(".py"):
        return False  # torchrig reads all of these to list its experiments
    return _holds_users_files(folder, study)


@cache
def _holds_users_files(folder: str, study: str) -> bool:
    if any(_TOOL_FOLDER_NAME.fullmatch(part) for part in Path(folder).parts):
        return False
    if _is_within_any(folder, (str(locations.PACKAGE), *known_caches(study))):
        return False
    if _is_system_folder(folder) and not is_within(folder, study):
        return False

    for ancestor in (Path(folder), *Path(folder).parents):
        # After `python -m venv .`, the study's own bin/ and etc/ are still the user's.
        is_directly_in_study = str(ancestor.parent) == study
        if not is_directly_in_study and _is_part_of_an_installation(ancestor):
            return False
    return True


def _is_system_folder(folder: str) -> bool:
    tools = tuple(os.path.expanduser(f"~/{name}") for name in _TOOLS_AT_HOME)
    return _is_within_any(folder, _SYSTEM_FOLDERS + tools) or bool(_SYSTEM_PATTERN.match(folder))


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
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    homes = {
        "XDG_CACHE_HOME": cache_home,
        "HF_HOME": _cache_folder("HF_HOME", usual=f"{cache_home}/huggingface"),
        "TORCH_HOME": os.environ.get("TORCH_HOME") or f"{cache_home}/torch",
    }
    folders = [_cache_folder(name, usual.format(**homes)) for name, usual in _CACHES.items()]
    folders.append(_cache_folder("TORCHINDUCTOR_CACHE_DIR", usual_inductor_cache()))

    home = os.path.realpath(os.path.expanduser("~"))
    caches = []
    for folder in folders:
        real_folder = os.path.realpath(os.path.expanduser(folder))
        holds_study_or_home = is_within(study, real_folder) or is_within(home, real_folder)
        if not holds_study_or_home:
            caches.append(real_folder)
    return tuple(caches)


def _cache_folder(variable: str, usual: str) -> str:
    """Return the folder that `variable` names if that is named like a cache, and else `usual`."""
    folder = os.environ.get(variable, "")
    return folder if _NAME_OF_A_CACHE.fullmatch(Path(folder).name) else usual


def usual_inductor_cache() -> str:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid_{os.getuid()}"
    return f"{tempfile.gettempdir()}/torchinductor_{user}"


def _is_within_any(path: str, folders: tuple[str, ...]) -> bool:
    return any(is_within(path, folder) for folder in folders)
