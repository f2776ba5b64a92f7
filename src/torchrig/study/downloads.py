"""Hub models: fetched on the host before a job, and read offline by the worker."""

import os
from pathlib import Path

from torchrig.errors import RigError
from torchrig.params import hub_repository


def cache() -> Path:
    """huggingface_hub's own rule, which planning must not need that package for."""
    base = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    home = Path(os.environ.get("HF_HOME", base))
    return Path(os.environ.get("HF_HUB_CACHE", home / "hub")).expanduser().resolve()


def offline() -> dict[str, str]:
    """The worker's variables: a download must never fall into a measurement."""
    return {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache())}


def folder(model: str) -> Path:
    return cache() / ("models--" + hub_repository(model).replace("/", "--"))


def revision(model: str, *, weights: bool = True) -> str | None:
    """The commit that is on this machine, if its config and any wanted weights all are."""
    ref = folder(model) / "refs/main"
    if not ref.is_file():
        return None
    snapshot = folder(model) / "snapshots" / (commit := ref.read_text().strip())
    has_weights = any(snapshot.glob("*.safetensors")) or any(snapshot.glob("*.bin"))
    partial = any(folder(model).glob("blobs/*.incomplete"))
    if weights and (partial or not has_weights):
        return None
    return commit if (snapshot / "config.json").exists() else None


def fetch(model: str, *, weights: bool = True) -> None:
    """Download `model`, with progress, unless it is here. A model on disk is never updated."""
    if revision(model, weights=weights):
        return
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError:
        package = "timm" if model.startswith("timm:") else "transformers"
        raise RigError(
            f"{model} needs {package}: run `pip install {package}`. If jobs run in a container, "
            "`pip install huggingface-hub` is enough here."
        ) from None
    repository = hub_repository(model)
    print(f"Downloading {repository}", flush=True)
    choices = ["model*.safetensors*", "pytorch_model*.bin*"] if weights else ["config.json"]
    try:
        for files in choices:
            snapshot_download(repository, allow_patterns=["config.json", files], cache_dir=cache())
            if any(folder(model).glob("snapshots/*/*.safetensors")):
                break
    except Exception as error:
        raise RigError(f"Cannot download {model}: {str(error).strip().splitlines()[0]}") from None
    if not revision(model, weights=weights):
        raise RigError(f"Cannot use {model}: {repository} has no config.json with PyTorch weights.")
