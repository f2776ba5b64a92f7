"""The sandbox's entry point for a command whose curves are wanted.

Every Python process of the command imports this module, so it must stay light. Only a process that
trains imports the step hooks.
"""

from torchrig.features.script.training_start import before_training


def install(steps: int | None) -> None:
    def watch_steps() -> None:
        from torchrig.features.convergence.run_watcher import RunWatcher

        RunWatcher(steps).install()

    before_training(watch_steps)
