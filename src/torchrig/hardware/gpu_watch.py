"""A process that watches a job's GPUs for other programs, and the ranks' way to ask it.

nvidia-smi in a container lists none of the processes outside it, so the watch runs on the host.
A rank writes a question to a folder that both can reach, and the watch writes the answer beside it.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrig.core import locations, parent_watchdog
from torchrig.core.files import write_json
from torchrig.hardware import contention, gpu_contention

PERIOD_S = 3.0  # between the watch's routine readings, each of which takes a little of the CPU
ANSWER_S = 90.0  # how long a rank waits for an answer, which is longer than nvidia-smi may take
_POLL_S = 0.02


def folder_of(scratch: Path, node: int) -> Path:
    """Return the folder through which the ranks on host `node` talk to its watch."""
    return scratch / f"gpu-watch-{node}"


@contextmanager
def running(scratch: Path, node: int, device: str) -> Iterator[None]:
    """Run the watch for one host of a job, unless it has no NVIDIA GPU or already has a watch.

    The watch also ends when the calling process does, so the caller may `exec` another program.
    """
    folder = folder_of(scratch, node)
    may_use_nvidia = device in ("auto", "cuda") and shutil.which("nvidia-smi") is not None
    if not may_use_nvidia or folder.exists():
        yield
        return

    folder.mkdir(parents=True)
    watch = subprocess.Popen(
        [sys.executable, "-S", "-m", __name__, str(folder)],
        cwd=folder,  # where no file of the user's can shadow an import
        env=os.environ | {"PYTHONPATH": str(locations.PACKAGE.parent)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=parent_watchdog.die_with_parent,
    )
    try:
        yield
    finally:
        watch.kill()
        watch.wait()


class GpuWatchClient:
    """Asks the watch about one rank's GPU."""

    def __init__(self, folder: Path, uuid: str) -> None:
        self._folder = folder
        self._uuid = uuid
        self._has_timed_out = False
        self.unknown: str | None = None  # why an answer could not rule other programs out
        (folder / f"{uuid}.gpu").touch()  # from here on, the watch reads this GPU regularly

    def causes_since(self, start_s: float, *, is_idle: bool) -> list[str]:
        """List the other programs' use of the GPU since `start_s`, a value of `time.time()`.

        `is_idle` promises that this rank has no work on the GPU while it waits for the answer.
        """
        if self._has_timed_out:
            return []
        question_file = self._folder / f"{secrets.token_hex(8)}.question"
        write_json(question_file, {"uuid": self._uuid, "start_s": start_s, "is_idle": is_idle})

        answer_file = question_file.with_suffix(".answer")
        deadline = time.monotonic() + ANSWER_S
        while not answer_file.exists():
            if time.monotonic() > deadline:
                self._has_timed_out = True
                self.unknown = "the watch on the host did not answer"
                return []
            time.sleep(_POLL_S)

        answer = json.loads(answer_file.read_bytes())
        answer_file.unlink()
        self.unknown = self.unknown or answer["unknown"]
        return list(answer["causes"])


class GpuWatch:
    """Reads the GPUs that ranks have named, and remembers when each program was last at work."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._next_reading_s = time.monotonic() + PERIOD_S
        # By GPU and then by process id: when the process was last seen at work, and the warning.
        self._last_seen: dict[str, dict[str, tuple[float, str]]] = {}

    def step(self) -> None:
        """Answer the open questions with one reading, or else take a reading if one is due."""
        question_files = list(self._folder.glob("*.question"))
        if question_files:
            self._answer(question_files)
        elif time.monotonic() >= self._next_reading_s:
            uuids = {file.stem for file in self._folder.glob("*.gpu")}
            if uuids:
                self._read(uuids, idle=set(), graphics=True)
            self._next_reading_s = time.monotonic() + PERIOD_S

    def _answer(self, question_files: list[Path]) -> None:
        questions = {file: json.loads(file.read_bytes()) for file in question_files}
        uuids = {question["uuid"] for question in questions.values()}
        idle = {question["uuid"] for question in questions.values() if question["is_idle"]}
        readings = self._read(uuids, idle, graphics=False)

        for file, question in questions.items():
            uuid = question["uuid"]
            sightings = self._last_seen[uuid].values()
            causes = [cause for seen_s, cause in sightings if seen_s >= question["start_s"]]
            answer = {"causes": causes, "unknown": readings[uuid].unknown}
            file.unlink()
            write_json(file.with_suffix(".answer"), answer)

    def _read(
        self, uuids: set[str], idle: set[str], *, graphics: bool
    ) -> dict[str, gpu_contention.GpuReading]:
        """Read the GPUs, and note in `_last_seen` each program that is at work on them."""
        # Our processes are those under the watch's parent. A worker in a container descends from
        # the engine instead, so it is found by the job's folder in its command line.
        worker_pids = contention.processes_naming(self._folder.parent)
        our_pids = contention.processes_under(os.getppid(), *worker_pids)
        readings = gpu_contention.read_gpus(sorted(uuids), our_pids, idle, graphics=graphics)

        for uuid, reading in readings.items():
            last_seen = self._last_seen.setdefault(uuid, {})
            for pid, cause in reading.causes.items():
                last_seen[pid] = (time.time(), cause)
        return readings


def main(folder: Path) -> None:
    watch = GpuWatch(folder)
    with suppress(FileNotFoundError):  # the job has ended, and its folder is gone
        while folder.exists():
            watch.step()
            time.sleep(_POLL_S)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
