"""The sandbox's entry point for a command whose loss curve is wanted."""

from torchrig.features.script.observer import with_first_optimizer


def install(steps: int) -> None:
    def start() -> None:
        from torchrig.features.convergence.loss_watcher import LossWatcher

        LossWatcher(steps).install()

    with_first_optimizer(start)
