"""Runs one of a job's commands once, in the sandbox, on each of the job's hosts.

The command starts its own ranks. So only the job's first rank on each host runs it, and the job's
other ranks wait for the outcome.
"""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchrig.core import file_kinds
from torchrig.core.errors import RigError
from torchrig.core.record import COMMIT_FOLDER, LOGS_FOLDER
from torchrig.hardware import machine
from torchrig.sandbox import kept_logs, used_files
from torchrig.sandbox.commit import Checkout
from torchrig.sandbox.run import Sandbox, Stopped
from torchrig.worker.context import Context
from torchrig.worker.multi_node import free_port

# A command is stopped this long before the job's timeout, to leave time for saying where it was.
_REPORTING_S = 3.0


@dataclass(frozen=True)
class ScriptCommand:
    name: str
    run: str  # the command line
    commit: str | None = None  # whose checkout it runs in, if not in the working tree

    @staticmethod
    def parse(name: str, value: str | Mapping[str, str]) -> "ScriptCommand":
        """Parse the value of a `Command` parameter."""
        if isinstance(value, str):
            return ScriptCommand(name, value)
        return ScriptCommand(name, value["run"], value.get("commit"))


@dataclass(frozen=True)
class Outcome:
    """What came of running a command once. A report is what one rank's observer measured."""

    reports: list[dict[str, Any]]  # by rank, or none unless every rank has reported
    error: str | None  # why the command stopped before its observers were done
    out_of_memory: str | None  # the evidence, if it stopped for that reason
    steps: int  # optimizer steps that it made
    written: list[str]  # the files that it wrote, which the sandbox set aside
    denials: list[str]  # a sentence for each thing that the guard denied
    guard: str  # the guard that protected the user's files, or "off"
    busy: str | None  # the warning, if other programs were at work during the timed steps
    logs_too_large: list[str] = field(default_factory=list)  # the logs that were too large to keep


def launch(
    ctx: Context,
    command: ScriptCommand,
    observer: str,
    options: dict[str, Any],
    *,
    timed: range,
    stall_s: float,
    out: Path,
    seed_offset: int = 0,
    keeps_logs: bool = False,
) -> Outcome:
    """Run `command`. Every rank of the job calls this, and gets the same outcome.

    `observer` is the module whose `install(**options)` runs in each of the command's processes.
    Other programs' load is watched during the steps in `timed`. Artifacts go to `out`, and with
    `keeps_logs` so do the logs of metrics that the command writes.
    """
    _limit_to_allowed_cores(ctx)
    checkout = Checkout(**ctx.checkouts[command.commit]) if command.commit else None
    failure_sign = ctx.out / ".work/command-failed"  # by which one host tells the others
    if ctx.rank == 0:
        failure_sign.parent.mkdir(exist_ok=True)
        failure_sign.unlink(missing_ok=True)
        out.mkdir(exist_ok=True)

    node, local_rank = divmod(ctx.rank, ctx.world_size // len(ctx.hosts))
    placeholders = _placeholder_values(ctx, node)
    host_outcome = None
    if local_rank == 0:
        command_line = command.run
        for name, value in placeholders.items():
            command_line = command_line.replace("{" + name + "}", value)
        sandbox = Sandbox(
            command_line,
            Path.cwd(),
            observer,
            options,
            variables=_launcher_variables(placeholders),
            checkout=checkout,
            failure_sign=failure_sign,
            seed_offset=seed_offset,
        )
        output = out / (f"output-node{node}.txt" if node else "output.txt")
        logs_folder = f"{LOGS_FOLDER}-node{node}" if node else LOGS_FOLDER
        logs = out / logs_folder if keeps_logs else None
        host_outcome = _run_on_host(ctx, sandbox, timed, stall_s, output, logs)
    else:
        ctx.gather(None)  # matches the gather in _run_on_host

    by_host = [outcome for outcome in ctx.gather(host_outcome) if outcome is not None]
    return _merge_outcomes(ctx, command, by_host)


def _limit_to_allowed_cores(ctx: Context) -> None:
    """A script chooses its own threads, so the config's limit applies as an affinity."""
    if ctx.cores < machine.allowed_cores():
        os.sched_setaffinity(0, machine.allowed_cpus()[: ctx.cores])


def _placeholder_values(ctx: Context, node: int) -> dict[str, str]:
    """Return what stands for `{nodes}` and the like in a command. All ranks must call this."""
    nodes = len(ctx.hosts)
    return {
        "ranks": str(ctx.world_size),
        "ranks_per_node": str(ctx.world_size // nodes),
        "nodes": str(nodes),
        "node_rank": str(node),
        "master_addr": ctx.hosts[0] if nodes > 1 else "127.0.0.1",
        "master_port": str(ctx.gather(free_port())[0]),
    }


def _launcher_variables(placeholders: dict[str, str]) -> dict[str, str]:
    """Return the environment variables that tell a command its ranks and its hosts."""
    variables = {}
    if placeholders["ranks_per_node"] != "1":
        variables["PET_NPROC_PER_NODE"] = placeholders["ranks_per_node"]  # torchrun's default
    if placeholders["nodes"] == "1":
        return variables
    return variables | {
        # A script with one process on each host reads these.
        "NODE_RANK": placeholders["node_rank"],
        "MASTER_ADDR": placeholders["master_addr"],
        "MASTER_PORT": placeholders["master_port"],
        "RANK": placeholders["node_rank"],
        "LOCAL_RANK": "0",
        "WORLD_SIZE": placeholders["nodes"],
        # torchrun reads its options from these.
        "PET_NODE_RANK": placeholders["node_rank"],
        "PET_MASTER_ADDR": placeholders["master_addr"],
        "PET_MASTER_PORT": placeholders["master_port"],
        "PET_NNODES": placeholders["nodes"],
    }


def _run_on_host(
    ctx: Context, sandbox: Sandbox, timed: range, stall_s: float, output: Path, logs: Path | None
) -> Outcome:
    """Run the command on this host. Its artifacts go to the folder of `output`."""
    error = None
    out_of_memory = None
    busy = None
    steps_to_ask_at = [timed.start, timed.stop]

    def on_steps(steps: int) -> None:
        """Ask about other programs' load as the timed steps begin, and again as they end.

        The second answer replaces the first, and covers exactly the timed steps.
        """
        nonlocal busy
        while ctx.contention and steps_to_ask_at and steps >= steps_to_ask_at[0]:
            del steps_to_ask_at[0]
            busy = ctx.contention.since_last_asked()

    with sandbox.running():
        try:
            sandbox.wait(len(ctx.hosts), stall_s, ctx.ends_at - _REPORTING_S, on_steps)
        except RigError as stopped:
            error = str(stopped)
            out_of_memory = stopped.out_of_memory if isinstance(stopped, Stopped) else None
        if sandbox.steps and not error:  # it may have ended by itself, within the timed steps
            on_steps(timed.stop)
        ctx.gather(None)  # stopping any sooner would break the other hosts' connections
        sandbox.stop()

        output.write_bytes(sandbox.without_secrets(sandbox.output.read_bytes()))
        shutil.copytree(sandbox.artifacts, output.parent, dirs_exist_ok=True)
        committed = used_files.include(sandbox)
        if sandbox.checkout:
            _copy_committed_files(committed, sandbox.checkout, output.parent)
        return Outcome(
            reports=[_without_used_files(report) for report in sandbox.reports()],
            error=error,
            out_of_memory=out_of_memory,
            steps=sandbox.steps,
            written=sandbox.set_aside(),
            denials=sandbox.denials(),
            guard=sandbox.summary().get("guard") or "",
            busy=busy,
            logs_too_large=kept_logs.keep_logs(sandbox, logs) if logs else [],
        )


def _copy_committed_files(files: list[Path], checkout: Checkout, out: Path) -> None:
    """An archive has no repository, so it gets a commit's code and settings as artifacts."""
    for file in files:
        name = file.relative_to(checkout.folder)
        if file_kinds.is_code_or_settings(file, name):
            copy = out / COMMIT_FOLDER / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def _without_used_files(report: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in report.items() if key != "used"}


def _merge_outcomes(ctx: Context, command: ScriptCommand, by_host: list[Outcome]) -> Outcome:
    """Join the hosts' outcomes. Raise if the script is not one training on the job's device."""
    errors = [host.error for host in by_host if host.error]
    busy_warnings = [host.busy for host in by_host if host.busy]
    reports = [report for host in by_host for report in host.reports]
    reports.sort(key=lambda report: report["rank"])

    world_size = reports[0]["world_size"] if reports else 0
    has_each_rank_once = [report["rank"] for report in reports] == list(range(world_size))
    if not has_each_rank_once:
        if not errors:
            hint = "Several trainings at once cannot be told apart."
            if len(ctx.hosts) > 1:
                hint = "Give its launcher {nodes}, {node_rank}, {master_addr} and {master_port}."
            raise RigError(
                f"`{command.run}` trained in {len(reports)} processes that are not the ranks of "
                f"one process group. {hint}"
            )
        reports = []

    for report in reports:
        device = report["device"]
        if device != ctx.device.type:
            raise RigError(
                f"The script trains on {device}, but the job's device is {ctx.device.type}, which "
                f"its numbers would be labelled with. Set `device` to {device}, or change the "
                "script's."
            )

    return Outcome(
        reports=reports,
        error=errors[0] if errors else None,
        out_of_memory=next((host.out_of_memory for host in by_host if host.out_of_memory), None),
        steps=max(host.steps for host in by_host),
        written=sorted({name for host in by_host for name in host.written}),
        denials=sorted({denial for host in by_host for denial in host.denials}),
        guard=by_host[0].guard,
        busy=busy_warnings[0] if busy_warnings else None,
        logs_too_large=[name for host in by_host for name in host.logs_too_large],
    )
