"""Step time, throughput, MFU and memory of unchanged training scripts, and where a step goes.

Each command is watched through torch's hooks, with its writes set aside, and is stopped once it has
been measured. Commands take turns, each in several fresh processes. The times hold all recurring
training work, over whole periods. Warm-up, compilation, evaluations and checkpoints are set apart.
"""

from torchrig import Context
from torchrig.core.errors import RigError, nearest
from torchrig.features.script.launch import ScriptCommand
from torchrig.features.script.rounds import run_interleaved
from torchrig.features.script.rows import record_commands
from torchrig.params import Command, Data, Positive, Size

EXPECTED_S = {"smoke": 15, "quick": 30}
PRESETS = {"smoke": {"steps": 10, "processes": 1}}


def run(
    ctx: Context,
    *,
    commands: dict[str, Command] = {"sample": "python -m torchrig.features.script.sample"},
    meant_to_differ: list[str] = [],
    steps: Size = 50,
    processes: Size | None = None,
    samples: Size | None = None,
    tokens_per_sample: Positive | None = None,
    files: list[Data] = [],
    stall_s: Positive = 300,
) -> None:
    """
    commands: By name, each as text or as `{run: ..., commit: ...}`. The first is the baseline.
    meant_to_differ: Commands whose first loss need not be the baseline's, as with another model.
    steps: Optimizer steps that are timed, after 5 of warm-up. Rare slow steps raise it.
    processes: For each command. By default 3 for one command, and else 4 to 24, as ratios need.
    samples: In one step over all ranks, where the model's inputs do not tell.
    files: Data to archive, as files or folders. What the commands read is fingerprinted anyway.
    stall_s: A command that makes no optimizer step for this long counts as hung.
    """
    if ctx.device.type == "xla":
        ctx.skip("A script's phases cannot be timed on XLA, which runs them as one graph.")

    for name in meant_to_differ:
        if name not in commands:
            raise RigError(f"`meant_to_differ` names no command: {name}. {nearest(name, commands)}")

    parsed = [ScriptCommand.parse(name, command) for name, command in commands.items()]
    measured = run_interleaved(ctx, parsed, steps=steps, processes=processes, stall_s=stall_s)
    record_commands(
        ctx,
        measured,
        baseline=parsed[0].name,
        meant_to_differ=meant_to_differ,
        samples=samples,
        tokens_per_sample=tokens_per_sample,
    )
