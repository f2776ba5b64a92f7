"""Settings that may speed a training step up, and a step that runs under one."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.checks.step import StepReference, StepResults
from torchrig.hardware import devices
from torchrig.hardware.devices import TORCH_DEFAULTS
from torchrig.models import snapshots
from torchrig.models.blocks import checkpoint_blocks
from torchrig.models.optimizers import retuned
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import dtype_name
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload
from torchrig.models.zero_weights import set_weights
from torchrig.torch_internals import cuda, dynamo
from torchrig.worker.timing.engine import Variant
from torchrig.worker.timing.threads import OwnThread


@dataclass(frozen=True)
class Setting:
    """A change to how a step runs, such as TF32, or several such changes together."""

    name: str
    paste: tuple[str, ...] = ()  # the lines that switch it on in the user's own script
    options: dict[str, Any] = field(default_factory=dict)  # which `Tuned` applies


DEFAULTS = Setting("defaults")
_TF32 = Setting("tf32", ("torch.backends.cuda.matmul.allow_tf32 = True",), {"tf32_matmul": True})
_CUDNN_BENCHMARK = Setting(
    "cudnn_benchmark", ("torch.backends.cudnn.benchmark = True",), {"cudnn_benchmark": True}
)
_CHANNELS_LAST = Setting(
    "channels_last",
    (
        "model = model.to(memory_format=torch.channels_last)",
        "images = images.contiguous(memory_format=torch.channels_last)",
    ),
    {"channels_last": True},
)
_COMPILE = Setting("compile", ("model = torch.compile(model)",), {"compile": True})


def combine(settings: Sequence[Setting]) -> Setting:
    """Return one setting that does what all of these do."""
    paste: list[str] = []
    options: dict[str, Any] = {}
    for setting in settings:
        paste += setting.paste
        options |= setting.options
    return Setting(" + ".join(setting.name for setting in settings), tuple(paste), options)


def candidate_settings(work: Workload, device: torch.device) -> dict[str, Setting | str]:
    """Return each setting by its name, or in its place the reason why it cannot matter here."""
    convolves = any(parameter.ndim == 4 for parameter in work.module.parameters())
    settings: dict[str, Setting | str] = {
        "tf32": _TF32 if "tf32" in devices.native_dtypes(device) else "this device has no TF32",
        "cudnn_benchmark": (
            _CUDNN_BENCHMARK
            if cuda.is_cuda(device) and convolves
            else "no convolution runs on cuDNN"
        ),
        "autocast": "the script uses it already" if work.autocast else _autocast_setting(device),
        "channels_last": _CHANNELS_LAST if convolves else "the model has no 2-D convolution",
        "fused_optimizer": _fused_optimizer_setting(work),
        "threads": _fewer_threads_setting(device),
        "compile": _COMPILE,
    }
    if device.type == "xla":
        for name in ("channels_last", "fused_optimizer", "compile"):
            settings[name] = "XLA chooses layouts, fuses and compiles by itself"
    return settings


def _autocast_setting(device: torch.device) -> Setting | str:
    half = devices.autocast_dtype(device)
    is_fast = dtype_name(half) in devices.native_dtypes(device) or device.type == "xla"
    if not is_fast or not devices.can_autocast(device, half):
        return "this device lacks autocast, or would only emulate half precision"

    paste = []
    if half == torch.float16:
        paste.append("scaler = torch.amp.GradScaler()  # scale the loss, and step through it")
    paste.append(f'with torch.autocast("{device.type}", dtype={half}): ...  # forward and loss')
    return Setting("autocast", tuple(paste), {"autocast": half})


def _fused_optimizer_setting(work: Workload) -> Setting | str:
    if not work.optimizer.can_fuse:
        return f"{work.optimizer} has no fused form to switch on"
    line = f"optimizer = torch.optim.{work.optimizer.name}(model.parameters(), fused=True)"
    return Setting("fused_optimizer", (line,), {"fused": True})


def _fewer_threads_setting(device: torch.device) -> Setting | str:
    threads = torch.get_num_threads() // 2
    if device.type != "cpu" or threads == 0:
        return "there are no CPU threads to spare"
    return Setting("threads", (f"torch.set_num_threads({threads})",), {"threads": threads})


class Tuned:
    """A training step under a setting, on a copy of the model."""

    def __init__(
        self, work: Workload, setting: Setting, device: torch.device, *, own_plans: bool = False
    ) -> None:
        """Apply `setting` to a copy of `work` on `device`.

        torch keeps the cuDNN algorithm that it first chose for a convolution, for each thread. With
        `own_plans`, the step runs on a thread of its own, and so chooses its own algorithms.
        """
        self.options = setting.options
        if work.autocast:  # a model from a script keeps that script's autocast in every setting
            self.options = {"autocast": work.autocast} | setting.options
        self.device = device
        self._run: Callable[..., Any] = OwnThread(device).run if own_plans else _call

        work = work.copy(device)
        self.module = work.module
        if self.options.get("channels_last"):
            self.module.to(memory_format=torch.channels_last)
            args, kwargs = map_tensors(_channels_last, (work.args, work.kwargs))
            work = replace(work, args=args, kwargs=kwargs)
        if self.options.get("fused"):
            work = replace(work, optimizer=work.optimizer.fused())
        if self.options.get("checkpointing"):
            checkpoint_blocks(work)
        if self.options.get("compile"):
            # All models of one class share dynamo's limit on recompilations. Past that limit,
            # they would run eagerly.
            dynamo.allow_recompilations(64)
            self.module.compile(dynamic=False)
        self.work = work

    def switches(self, **changes: bool) -> AbstractContextManager[None]:
        """Return a context that sets torch's global switches, such as TF32, for this step.

        This setting overrides torch's defaults, and `changes` overrides both.
        """
        values: dict[str, Any] = dict(TORCH_DEFAULTS)
        for name in (*TORCH_DEFAULTS, "threads"):
            if name in self.options:
                values[name] = self.options[name]
        values.update(changes)
        return devices.switches(**values)

    def trainer(self, **adam_options: Any) -> Trainer:
        half = self.options.get("autocast")
        trainer = Trainer([self.work], self.device, half, scale_loss=half == torch.float16)
        retuned(trainer.optimizer, adam_options)  # changes the optimizer in place
        return trainer

    def compile_s(self) -> float:
        """Return how much longer the first step takes than the second."""
        trainer = self.trainer(lr=0.0)
        seconds = []
        for _ in range(2):
            start = time.perf_counter()
            with self.switches():
                float(self._run(trainer.step))  # reading the loss waits for the device
            seconds.append(time.perf_counter() - start)
        return max(0.0, seconds[0] - seconds[1])

    @property
    def rounding(self) -> torch.dtype:
        """The coarsest precision in the step. TF32 has the mantissa of float16."""
        if self.options.get("autocast"):
            return self.options["autocast"]
        if self.options.get("tf32_matmul") and self.work.dtype == torch.float32:
            return torch.float16
        return self.work.dtype

    def results(self, reference: StepReference, *, loss_factor: float = 1.0) -> StepResults:
        """Run one step from the reference's weights, and then put this model's own back.

        A `loss_factor` other than 1 makes the gradients wrong on purpose, for a control.
        """

        def scaled_criterion(*arguments: Any) -> Tensor:
            return loss_factor * self.work.criterion(*arguments)

        saved_weights = snapshots.weights(self.module)
        trainer = self.trainer()
        trainer.chunks = [replace(self.work, criterion=scaled_criterion)]

        set_weights(self.module, dict(reference.work.module.named_parameters()))
        devices.end_graph(self.device)
        with self.switches(tf32_conv=False):  # as it is off for the reference
            results = self._run(partial(reference.run, trainer))

        set_weights(self.module, saved_weights)
        devices.end_graph(self.device)
        return results

    def variant(self) -> Variant:
        return Variant(partial(self._run, self.trainer().step), context=self.switches)


def _call(step: Callable[[], Any]) -> Any:
    return step()


def _channels_last(_: str, tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
