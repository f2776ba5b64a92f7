"""Hub models: fetched on the host before a job, and read offline by the worker."""

import importlib.util
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchrig.core.errors import RigError, describe_error
from torchrig.params import HUB_PINS, hub_repository, hub_revision
from torchrig.study.config.jobs import Job


def cache() -> Path:
    folder = os.environ.get("HF_HUB_CACHE") or _hub().constants.HF_HUB_CACHE
    return Path(folder).expanduser().resolve()


def offline() -> dict[str, str]:
    """Return variables that keep the worker offline, so that no download disturbs a timing."""
    variables = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(cache())}
    if HUB_PINS in os.environ:
        variables[HUB_PINS] = os.environ[HUB_PINS]
    return variables


def folder(model: str) -> Path:
    name = _hub().file_download.repo_folder_name(repo_id=hub_repository(model), repo_type="model")
    return cache() / str(name)


def folders(model: str) -> list[Path]:
    """List the folders of a model's files. Weights may be links into a shared store."""
    model_folder = folder(model)
    targets = {path.resolve().parent for path in model_folder.rglob("*") if path.is_symlink()}
    elsewhere = sorted(path for path in targets if not path.is_relative_to(model_folder))
    return [path for path in (model_folder, *elsewhere) if path.is_dir()]


def fetch_all(jobs: Iterable[Job]) -> None:
    wanted = []
    for job in jobs:
        wanted += [(model, model in job.named.pretrained) for model in job.named.hub]
    for model, needs_weights in dict.fromkeys(wanted):
        fetch(model, weights=needs_weights)


def _hub() -> Any:
    """Import huggingface_hub only when needed, since it is optional."""
    import huggingface_hub.constants
    import huggingface_hub.file_download

    return huggingface_hub


def revision(model: str, *, weights: bool = True) -> str | None:
    """Return the cached commit of a model, or None if its config or wanted weights are missing."""
    config = _cached(model, "config.json")
    if config is None or (weights and not _has_weights(model)):
        return None
    return config.parent.name


def _cached(model: str, name: str) -> Path | None:
    """Return the path of the model's file `name` in the cache, or None if it is not there."""
    if importlib.util.find_spec("huggingface_hub") is None:
        return None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(hub_repository(model), name, cache(), hub_revision(model))
    return Path(path) if isinstance(path, str) else None


def _has_weights(model: str) -> bool:
    """Say whether the weights are cached, as one file or as every shard of an index."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if _cached(model, name):
            return True
        index = _cached(model, f"{name}.index.json")
        if index:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            if all(_cached(model, shard) for shard in shards):
                return True
    return False


def fetch(model: str, *, weights: bool = True) -> None:
    """Download what is missing of `model`. A cached model is never updated."""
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
    # A repository may have its weights in both formats, and one of them is enough.
    patterns = ["model*.safetensors*", "pytorch_model*.bin*"] if weights else ["config.json"]
    try:
        for pattern in patterns:
            snapshot_download(
                repository,
                cache_dir=cache(),
                revision=hub_revision(model),
                allow_patterns=["config.json", pattern],
            )
            if revision(model, weights=weights):
                break
    except GatedRepoError:
        raise RigError(
            f"{model} is gated. Accept its terms on its page at the Hub, and run `hf auth login`."
        ) from None
    except Exception as error:
        raise RigError(f"Cannot download {model}: {describe_error(error)}.") from None
    if not revision(model, weights=weights):
        raise RigError(f"Cannot use {model}: {repository} has no config.json with PyTorch weights.")
