"""Runs one of a job's commands once, in the sandbox, on each of the job's hosts."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrig.core import file_kinds
from torchrig.core.errors import RigError
from torchrig.core.record import COMMIT_FOLDER
from torchrig.hardware import machine
from torchrig.sandbox import used_files
from torchrig.sandbox.commit import Checkout
from torchrig.sandbox.run import Sandbox
from torchrig.worker.context import Context
from torchrig.worker.multi_node import free_port

_REPORTING_S = 3.0  # of timeout_s, kept for saying where the command was


@dataclass(frozen=True)
class ScriptCommand:
    name: str
    run: str
    commit: str | None = None

    @staticmethod
    def of(name: str, given: str | Mapping[str, str]) -> "ScriptCommand":
        """Parse the value of a `Command` parameter."""
        if isinstance(given, str):
            return ScriptCommand(name, given)
        return ScriptCommand(name, given["run"], given.get("commit"))


@dataclass(frozen=True)
class Outcome:
    reports: list[dict[str, Any]]  # by rank, or none unless every rank has reported
    error: str | None  # why the command stopped before its observers were done
    steps: int  # optimizer steps that it made
    written: list[str]  # the files that were set aside
    denials: list[str]  # a sentence for each thing that the guard denied
    guard: str
    busy: str | None  # the warning, if other programs were at work during the timed steps


def launch(
    ctx: Context,
    command: ScriptCommand,
    observer: str,
    options: dict[str, Any],
    *,
    timed: range,
    stall_s: float,
    out: Path,
) -> Outcome:
    """Every rank of the job calls this, and gets the same outcome. Artifacts go to `out`."""
    _keep_to_own_cores(ctx)
    checkout = Checkout(**ctx.checkouts[command.commit]) if command.commit else None
    failure_sign = ctx.out / ".work/command-failed"
    if ctx.rank == 0:
        failure_sign.parent.mkdir(exist_ok=True)
        failure_sign.unlink(missing_ok=True)
        out.mkdir(exist_ok=True)
    node, place_on_node = divmod(ctx.rank, ctx.world_size // len(ctx.hosts))
    places = _places(ctx, node)
    if place_on_node:
        ctx.gather(None)  # as the first rank of each host does, before it stops the command
        return _joined(ctx, command, [*filter(None, ctx.gather(None))])
    run = command.run
    for name, value in places.items():
        run = run.replace(f"{{{name}}}", value)
    variables = _variables(places) if len(ctx.hosts) > 1 else {}
    sandbox = Sandbox(run, Path.cwd(), observer, options, variables, checkout, failure_sign)
    output = out / (f"output-node{node}.txt" if node else "output.txt")
    outcome = _run_on_host(ctx, sandbox, timed, stall_s, output)
    return _joined(ctx, command, [*filter(None, ctx.gather(outcome))])


def _keep_to_own_cores(ctx: Context) -> None:
    """A script chooses its own threads, so the config's limit applies as an affinity."""
    if ctx.cores < machine.allowed_cores():
        os.sched_setaffinity(0, machine.allowed_cpus()[: ctx.cores])


def _places(ctx: Context, node: int) -> dict[str, str]:
    nodes = len(ctx.hosts)
    return {
        "nodes": str(nodes),
        "node_rank": str(node),
        "master_addr": ctx.hosts[0] if nodes > 1 else "127.0.0.1",
        "master_port": str(ctx.gather(free_port())[0]),
    }


def _variables(places: dict[str, str]) -> dict[str, str]:
    """torchrun reads its options from PET_*. A script with one process a host reads the others."""
    shared = {name.upper(): places[name] for name in ("node_rank", "master_addr", "master_port")}
    for_torchrun = {f"PET_{name}": value for name, value in shared.items()}
    ranks = {"RANK": places["node_rank"], "LOCAL_RANK": "0", "WORLD_SIZE": places["nodes"]}
    return shared | for_torchrun | ranks | {"PET_NNODES": places["nodes"]}


def _run_on_host(
    ctx: Context, sandbox: Sandbox, timed: range, stall_s: float, output: Path
) -> Outcome:
    """The command's artifacts go to the folder of `output`."""
    error, edges = None, [timed.start, timed.stop]
    warnings: list[str | None] = [None]

    def on_steps(steps: int) -> None:
        while ctx.contention and edges and steps >= edges[0]:
            del edges[0]
            warnings.append(ctx.contention.since_last_asked())

    with sandbox.running():
        try:
            sandbox.wait(len(ctx.hosts), stall_s, ctx.ends_at - _REPORTING_S, on_steps)
        except RigError as stopped:
            error = str(stopped)
        ctx.gather(None)  # stopping any sooner would break the other hosts' connections
        sandbox.stop()
        output.write_bytes(sandbox.without_secrets(sandbox.output.read_bytes()))
        shutil.copytree(sandbox.artifacts, output.parent, dirs_exist_ok=True)
        committed = used_files.include(sandbox)
        if sandbox.checkout:
            _keep_committed(committed, sandbox.checkout, output.parent)
        return Outcome(
            reports=[_without_used_files(report) for report in sandbox.reports()],
            error=error,
            steps=sandbox.steps,
            written=sandbox.set_aside(),
            denials=sandbox.denials(),
            guard=sandbox.summary().get("guard") or "",
            busy=warnings[-1],
        )


def _keep_committed(files: list[Path], checkout: Checkout, out: Path) -> None:
    """An archive has no repository, so it gets a commit's code and settings as artifacts."""
    for file in files:
        name = file.relative_to(checkout.folder)
        if file_kinds.is_code_or_settings(file, name):
            copy = out / COMMIT_FOLDER / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _without_used_files(report: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in report.items() if key != "used"}


def _joined(ctx: Context, command: ScriptCommand, by_host: list[Outcome]) -> Outcome:
    reports = sorted((r for host in by_host for r in host.reports), key=lambda r: r["rank"])
    error = next((host.error for host in by_host if host.error), None)
    ranks, world_size = [r["rank"] for r in reports], reports[0]["world_size"] if reports else 0
    if ranks != list(range(world_size)):
        if not error:
            hint = "Several trainings at once cannot be told apart."
            if len(ctx.hosts) > 1:
                hint = "Give its launcher {nodes}, {node_rank}, {master_addr} and {master_port}."
            raise RigError(
                f"`{command.run}` trained in {len(ranks)} processes that are not the ranks of one "
                f"process group. {hint}"
            )
        reports = []
    for device in {report["device"] for report in reports} - {ctx.device.type}:
        raise RigError(
            f"The script trains on {device}, but the job's device is {ctx.device.type}, which its "
            f"numbers would be labelled with. Set `device` to {device}, or change the script's."
        )
    return Outcome(
        reports=reports,
        error=error,
        steps=max(host.steps for host in by_host),
        written=sorted({name for host in by_host for name in host.written}),
        denials=sorted({denial for host in by_host for denial in host.denials}),
        guard=by_host[0].guard,
        busy=next((host.busy for host in by_host if host.busy), None),
    )
