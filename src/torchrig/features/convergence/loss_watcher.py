"""Runs inside the script: reports each step's loss and time, after the last."""

import itertools

from torchrig.features.script.step_hooks import StepHooks
from torchrig.hardware import devices
from torchrig.sandbox import inside


class LossWatcher(StepHooks):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def step_ends(self) -> None:
        if len(self.logs) == 1:
            self.phases.use_device(self.device)
        if len(self.logs) == self.steps:
            devices.synchronize(self.device)
            seconds = itertools.accumulate(sum(log.seconds().values()) for log in self.logs)
            losses = [log.loss() for log in self.logs]
            inside.finish({"device": self.device.type, "losses": losses, "seconds": [*seconds]})
