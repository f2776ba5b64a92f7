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
from torchrig.worker.timing.engine import Variant
from torchrig.worker.timing.threads import OwnThread


@dataclass(frozen=True)
class Setting:
    name: str
    paste: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


DEFAULTS = Setting("defaults")


def combine(settings: Sequence[Setting]) -> Setting:
    return Setting(
        " + ".join(setting.name for setting in settings),
        tuple(line for setting in settings for line in setting.paste),
        {key: value for setting in settings for key, value in setting.options.items()},
    )


def candidate_settings(work: Workload, device: torch.device) -> dict[str, Setting | str]:
    """Each setting, or the reason why it cannot matter here."""
    half, threads = devices.autocast_dtype(device), torch.get_num_threads() // 2
    convolves = any(p.ndim == 4 for p in work.module.parameters())
    is_native = dtype_name(half) in devices.native_dtypes(device)
    scaler = ("scaler = torch.amp.GradScaler()  # scale the loss, and step through it",)
    found: list[tuple[str, bool, str, tuple[str, ...], dict[str, Any]]] = [
        (
            "tf32",
            "tf32" in devices.native_dtypes(device),
            "this device has no TF32",
            ("torch.backends.cuda.matmul.allow_tf32 = True",),
            {"tf32_matmul": True},
        ),
        (
            "cudnn_benchmark",
            device.type == "cuda" and convolves,
            "no convolution runs on cuDNN",
            ("torch.backends.cudnn.benchmark = True",),
            {"cudnn_benchmark": True},
        ),
        (
            "autocast",
            (is_native or device.type == "xla") and devices.can_autocast(device, half),
            "this device lacks autocast, or would only emulate half precision",
            (
                *(scaler if half == torch.float16 else ()),
                f'with torch.autocast("{device.type}", dtype={half}): ...  # forward and loss',
            ),
            {"autocast": half},
        ),
        (
            "channels_last",
            convolves,
            "the model has no 2-D convolution",
            (
                "model = model.to(memory_format=torch.channels_last)",
                "images = images.contiguous(memory_format=torch.channels_last)",
            ),
            {"channels_last": True},
        ),
        (
            "fused_optimizer",
            work.optimizer.can_fuse,
            f"{work.optimizer} has no fused form to switch on",
            (f"optimizer = torch.optim.{work.optimizer.name}(model.parameters(), fused=True)",),
            {"fused": True},
        ),
        (
            "threads",
            device.type == "cpu" and threads > 0,
            "there are no CPU threads to spare",
            (f"torch.set_num_threads({threads})",),
            {"threads": threads},
        ),
        ("compile", True, "", ("model = torch.compile(model)",), {"compile": True}),
    ]
    settings: dict[str, Setting | str] = {
        name: Setting(name, paste, options) if applies else reason
        for name, applies, reason, paste, options in found
    }
    if device.type == "xla":
        own = ("channels_last", "fused_optimizer", "compile")
        settings |= dict.fromkeys(own, "XLA chooses layouts, fuses and compiles by itself")
    return settings


class Tuned:
    """A training step under a setting, on a copy of the model."""

    def __init__(
        self, work: Workload, setting: Setting, device: torch.device, *, own_plans: bool = False
    ) -> None:
        """With `own_plans`, it shares no cuDNN plan with another step."""
        self.options, self.device = setting.options, device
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
            # Every model and variant of one class shares this limit, past which it runs eagerly.
            torch.compiler.config.recompile_limit = 64
            self.module.compile(dynamic=False)
        self.work = work

    def switches(self, **changes: bool) -> AbstractContextManager[None]:
        names = (*TORCH_DEFAULTS, "threads")
        own = {name: self.options[name] for name in names if name in self.options}
        return devices.switches(**TORCH_DEFAULTS | own | changes)

    def trainer(self, **adam_options: Any) -> Trainer:
        half = self.options.get("autocast")
        trainer = Trainer([self.work], self.device, half, scale_loss=half == torch.float16)
        retuned(trainer.optimizer, adam_options)
        return trainer

    def compile_s(self) -> float:
        """How much longer the first step takes than the second."""
        trainer, seconds = self.trainer(lr=0.0), []
        for _ in range(2):
            start = time.perf_counter()
            with self.switches():
                float(self._run(trainer.step))
            seconds.append(time.perf_counter() - start)
        return seconds[0] - seconds[1]

    @property
    def rounding(self) -> torch.dtype:
        """The coarsest precision in the step. TF32 has the mantissa of float16."""
        if self.options.get("autocast"):
            return self.options["autocast"]
        if self.options.get("tf32_matmul") and self.work.dtype == torch.float32:
            return torch.float16
        return self.work.dtype

    def results(self, reference: StepReference, *, loss_factor: float = 1.0) -> StepResults:
        """One step's results, from the reference's weights. Its own are put back afterwards."""
        before, trainer, work = snapshots.weights(self.module), self.trainer(), self.work
        trainer.chunks = [
            replace(work, criterion=lambda *given: loss_factor * work.criterion(*given))
        ]
        set_weights(self.module, dict(reference.work.module.named_parameters()))
        devices.end_graph(self.device)
        with self.switches(tf32_conv=False):
            results = self._run(partial(reference.run, trainer))
        set_weights(self.module, before)
        devices.end_graph(self.device)
        return results

    def variant(self) -> Variant:
        return Variant(partial(self._run, self.trainer().step), context=self.switches)


def _call(step: Callable[[], Any]) -> Any:
    return step()


def _channels_last(_: str, tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
