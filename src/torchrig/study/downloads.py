"""Hub models: fetched on the host before a job, and read offline by the worker."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from torchrig.errors import RigError
from torchrig.params import hub_repository, hub_revision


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


def folders(model: str) -> list[Path]:
    """All that its files lie in. Weights may be links into the cache's shared `blobs`."""
    return [path for path in (folder(model), cache() / "blobs") if path.is_dir()]


def revision(model: str, *, weights: bool = True) -> str | None:
    """The commit that is on this machine, if its config and any wanted weights all are."""
    if (config := _cached(model, "config.json")) is None or (weights and not _has_weights(model)):
        return None
    return config.parent.name


def _cached(model: str, name: str) -> Path | None:
    if importlib.util.find_spec("huggingface_hub") is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(hub_repository(model), name, cache(), hub_revision(model))
    return Path(path) if isinstance(path, str) else None


def _has_weights(model: str) -> bool:
    """In one file, or in every shard that an index lists."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if _cached(model, name):
            return True
        if index := _cached(model, f"{name}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if all(_cached(model, shard) for shard in shards):
                return True
    return False


def fetch(model: str, *, weights: bool = True) -> None:
    """Download what is missing of `model`, with progress. A model on disk is never updated."""
    if revision(model, weights=weights):
        return
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import GatedRepoError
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
            wanted: Any = {
                "revision": hub_revision(model),
                "allow_patterns": ["config.json", files],
            }
            snapshot_download(repository, cache_dir=cache(), **wanted)
            if revision(model, weights=weights):
                break
    except GatedRepoError:
        raise RigError(
            f"{model} is gated. Accept its terms on its page at the Hub, and run `hf auth login`."
        ) from None
    except Exception as error:
        raise RigError(f"Cannot download {model}: {str(error).strip().splitlines()[0]}") from None
    if not revision(model, weights=weights):
        raise RigError(f"Cannot use {model}: {repository} has no config.json with PyTorch weights.")
