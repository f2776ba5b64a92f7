"""The sandbox's entry point for a command whose loss curve is wanted.

Every Python process of the command imports this module, so it must stay light. Only a process that
trains imports the step hooks.
"""

import itertools

from torchrig.features.script.training_start import before_training
from torchrig.sandbox import inside


def install(steps: int) -> None:
    before_training(lambda: _watch_losses(steps))


def _watch_losses(steps: int) -> None:
    """After `steps` steps, report each one's loss and the time so far, and stop the script."""
    from torchrig.features.script.step_hooks import StepHooks
    from torchrig.hardware import devices

    def step_ends() -> None:
        if len(hooks.logs) == 1:  # the first update has shown the device
            hooks.phases.use_device(hooks.device)
        if len(hooks.logs) == steps:
            devices.synchronize(hooks.device)
            step_seconds = [sum(log.seconds().values()) for log in hooks.logs]
            report = {
                "device": hooks.device.type,
                "losses": [log.loss() for log in hooks.logs],
                "seconds": list(itertools.accumulate(step_seconds)),
            }
            inside.finish(report)

    hooks = StepHooks(on_step_end=step_ends)
    hooks.install()
