"""Runs calls on a thread of their own, which gives them cuDNN plans of their own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

import torch

from torchrig.hardware import devices

Result = TypeVar("Result")


class OwnThread:
    """A thread on which one variant's calls run.

    torch keeps a convolution's first cuDNN plan for each thread, whatever `cudnn.benchmark` says.
    So two settings of that flag are both really tried only on two threads.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = ThreadPoolExecutor(1, initializer=_prepare_thread, initargs=(device,))

    def run(self, call: Callable[[], Result]) -> Result:
        return self._pool.submit(copy_context().run, call).result()


def _prepare_thread(device: torch.device) -> None:
    devices.select(device.type, device.index or 0)
    torch.autograd.set_multithreading_enabled(False)  # or backward would share one thread's plans
