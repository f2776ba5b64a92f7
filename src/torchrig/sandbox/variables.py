"""The environment variables of a guarded command."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from torchrig.core import installed_files
from torchrig.core.spec import THREAD_VARIABLES
from torchrig.sandbox.layout import CHANNEL, STARTUP, Layout

# A trial must not show up as a run in the user's experiment tracker.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
}
# The job's own rank and threads, which the command must not take for its own.
_JOB_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+|"
    + "|".join(THREAD_VARIABLES)
)


def build_environment(
    layout: Layout, folder: Path, user_variables: Mapping[str, str]
) -> dict[str, str]:
    """Return the command's whole environment, starting from the job's.

    `user_variables` override the job's variables, but cannot switch a tracker on or our hooks off.
    """
    variables = {
        name: value for name, value in os.environ.items() if not _JOB_VARIABLES.fullmatch(name)
    }
    # `python` and `torchrun` are the job's own, also where its environment is not activated.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # This cache would otherwise move with TMPDIR, and be cold in every process.
    variables.setdefault("TORCHINDUCTOR_CACHE_DIR", installed_files.usual_inductor_cache())
    variables |= {"TMPDIR": layout.temporary, "PWD": str(folder), "PYTHONUNBUFFERED": "1"}
    variables.update(user_variables)
    variables.update(_TRACKERS_OFF)
    variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{layout.temporary}/mlflow.db"

    search_path = [str(STARTUP)]
    if variables.get("PYTHONPATH"):
        search_path.append(variables["PYTHONPATH"])
    variables["PYTHONPATH"] = os.pathsep.join(search_path)
    variables[CHANNEL] = layout.channel
    return variables
