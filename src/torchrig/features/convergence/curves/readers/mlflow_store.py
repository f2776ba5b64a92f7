"""Reads a run's folder in MLflow's file store, which is usually under `mlruns`."""

from pathlib import Path

import numpy as np

from torchrig.features.convergence.curves.readers.series import Labels, NotALog, Series


def is_run_folder(folder: Path) -> bool:
    return (folder / "meta.yaml").is_file() and (folder / "metrics").is_dir()


def read_run_folder(folder: Path) -> list[Series]:
    """Each metric is a file, with a timestamp, a value and a step in each line."""
    if "lifecycle_stage: deleted" in _text_of(folder / "meta.yaml"):
        raise NotALog("It was deleted in MLflow.")
    labels = Labels(
        run=_text_of(folder / "tags/mlflow.runName") or None,
        run_id=folder.name,
        seed=_text_of(folder / "params/seed") or None,
    )

    all_series = []
    for file in sorted((folder / "metrics").rglob("*")):
        if file.is_file() and file.stat().st_size:
            values, steps = np.loadtxt(file, usecols=(1, 2), ndmin=2).T
            metric = file.relative_to(folder / "metrics").as_posix()
            all_series.append(Series(metric, steps, values, labels=labels))
    return all_series


def _text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8").strip() if file.is_file() else ""
