"""Starts a job's worker on one host: `python -m torchrig.study.run.node START.json INDEX`."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.core.files import digest
from torchrig.hardware import gpu_watch, machine
from torchrig.study.config.jobs import Job, Study
from torchrig.study.runtimes import downloads, mounts
from torchrig.study.runtimes.commands import ContainerAccess, worker_command
from torchrig.study.runtimes.engines import ENGINES, Runtime, image_id
from torchrig.study.runtimes.variables import named_files, tuning_variables


class WorkerLaunch(BaseModel):
    """What a host needs to start the worker. Each host looks up its own GPUs."""

    study: Study
    job: Job
    runtime: Runtime
    out: Path  # the attempt's folder, which is JOB/attempts/ATTEMPT
    variables: dict[str, str]  # the environment variables that the worker gets
    visible_gpus: str | None = None  # CUDA_VISIBLE_DEVICES, which ssh does not pass on

    @property
    def readable(self) -> list[Path]:
        """The files and folders that the job's container may read."""
        root = self.study.root
        named = self.job.named
        code = list(named.code)
        if self.job.uses.endswith(".py"):
            code.append(self.job.uses)

        paths = [root]
        paths += [locations.expand(name, root).parent for name in code]
        paths += [locations.expand(name, root) for name in named.data]
        for model in named.hub:
            paths += downloads.folders(model)
        return paths

    def on_host(self, path: Path) -> Path | None:
        """Return where a file that the job saw lies on this host. None if it is the image's own."""
        if self.runtime.name == "host":
            return path
        mounted = mounts.on_host(path, self._mounts)
        if mounted or self.runtime.name in ENGINES:
            return mounted
        return path if path.exists() else None  # Apptainer also mounts what the cluster has chosen

    @cached_property
    def _mounts(self) -> dict[Path, Path]:
        """The host's path for each path that is mounted in the container."""
        users_mounts = mounts.given_in(self.study.settings.container.run_args)
        our_mounts = {path: path for path in self.readable}
        root = self.study.root
        return our_mounts | {inside: root / source for inside, source in users_mounts.items()}

    def command(self, node: int) -> list[str]:
        """Make this node's home folder, and return the command that starts its worker."""
        home = self.out / f".work/home-{node}"
        home.mkdir(parents=True, exist_ok=True)
        container = access(
            self.study,
            self._container_name(node),
            read=self.readable,
            write=[self.out],
            variables=self.variables,
            host_network=self.job.nodes > 1,
            home=home,
        )
        spec = str(self.out / ".work/spec.json")
        return worker_command(self.runtime, container, "job", spec, f"--node={node}")

    def watching_gpus(self, node: int) -> AbstractContextManager[None]:
        """Watch the GPUs from outside the container. A worker on the host starts its own watch."""
        if self.runtime.name == "host":
            return nullcontext()
        return gpu_watch.running(self.out / ".work", node, self.study.settings.device)

    def remove_container(self, node: int) -> None:
        if self.runtime.name in ENGINES:
            at_once = ["--time=0"] if machine.is_podman(self.runtime.name) else []
            machine.ask(self.runtime.name, "rm", "--force", *at_once, self._container_name(node))

    def _container_name(self, node: int) -> str:
        """Name the container.

        Every attempt uses the same name, so that it can remove one that a killed run left.
        """
        job_folder = self.out.parents[1]
        return f"torchrig-{digest(str(job_folder))[:12]}-{node}"


def access(study: Study, name: str, **fields: Any) -> ContainerAccess:
    """Describe a container with the study's GPUs and `run_args`.

    `fields` has further fields of ContainerAccess.
    """
    gpus = [] if study.settings.device == "cpu" else machine.selected_gpus()
    fields.setdefault("variables", tuning_variables())
    fields["read"] = [*fields.get("read", []), *named_files(fields["variables"])]
    run_args = study.settings.container.run_args
    if study.settings.runtime != "host":
        run_args = study.settings.revealed(run_args)
    return ContainerAccess(name, gpus=gpus, run_args=run_args, **fields)


def main(file: str, index: str) -> None:
    """Replace this process with the worker of node `index`. `file` holds a WorkerLaunch."""
    launch = WorkerLaunch.model_validate_json(Path(file).read_bytes())
    runtime = launch.runtime
    node = int(index)
    if launch.visible_gpus is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = launch.visible_gpus

    try:
        if runtime.name in ENGINES and not image_id(runtime.name, str(runtime.image_id)):
            raise RigError(
                f"{runtime.name} on {os.uname().nodename} lacks the image {runtime.image}."
            )
        launch.remove_container(node)
        command = launch.command(node)
    except RigError as error:
        sys.exit(f"torchrig: {error}")

    os.chdir(launch.study.root)
    with launch.watching_gpus(node):
        os.execvpe(command[0], command, os.environ | launch.variables)


if __name__ == "__main__":
    main(*sys.argv[1:])
