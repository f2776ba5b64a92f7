"""Variants of a model's training step, such as autocast, each checked against the plain step."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from torchrig.checks.tensor_error import worst_error
from torchrig.core.metrics import COMPILE_TIME, RELATIVE_ERROR
from torchrig.core.record import MISSED_CONTROL, Labels
from torchrig.features.training.emulation import would_overrun
from torchrig.features.training.setting_check import SettingCheck
from torchrig.features.training.settings import DEFAULTS, Setting, Tuned
from torchrig.hardware import devices, xla
from torchrig.models import flop_counter
from torchrig.models.blocks import blocks_of, checkpoint_blocks
from torchrig.models.flop_counter import FlopCount
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.training import Trainer
from torchrig.models.workload import Workload, train_without_dropout
from torchrig.params import PLAIN
from torchrig.worker.context import MIN_ROUNDS, Context
from torchrig.worker.timing.engine import Variant

_STEPS_OF_CHECKS = 5


def options_of(variant: str, half: torch.dtype) -> dict[str, Any]:
    """The options of a Setting for a name such as `autocast+compile`."""
    return {name: half if name == "autocast" else True for name in variant.split("+")}


@dataclass(frozen=True, eq=False)
class Step:
    """One model under one variant, ready to be timed."""

    labels: Labels
    tuned: Tuned
    trainer: Trainer
    flops: int  # the model's own, so that recomputation is not counted as work done
    count: FlopCount = field(default_factory=FlopCount)  # of this variant

    @property
    def executed_flops(self) -> int:
        return self.flops + self.count.recomputed.total()

    @property
    def variant(self) -> Variant:
        return Variant(self.trainer.step, context=self.tuned.switches)


class Variants:
    def __init__(self, ctx: Context, work: Workload, half: torch.dtype) -> None:
        self.ctx, self.work, self.half = ctx, work, half
        train_without_dropout(work.module)
        self._counts = {False: self._count(checkpointing=False)}
        self.flops = self._counts[False].model

    def steps(self, names: list[str], optimizers: list[OptimizerChoice]) -> Iterator[Step]:
        """The plain step, the named variants, and then the plain step with each other optimizer."""
        ctx, work = self.ctx, self.work
        if not (plain := self._if_finite(PLAIN, Tuned(work, DEFAULTS, ctx.device))):
            return
        yield plain
        for name in dict.fromkeys(names):
            ctx.progress(f"{work.name}: {name}")
            if (tuned := self._if_it_matches(name)) and (step := self._if_finite(name, tuned)):
                yield step
        for optimizer in optimizers:
            tuned = Tuned(replace(work, optimizer=optimizer), DEFAULTS, ctx.device)
            if step := self._if_finite(str(optimizer), tuned):
                yield step

    def _count(self, *, checkpointing: bool) -> FlopCount:
        """Count on a copy, since a compiled step would run eagerly under the counter."""
        probe = self.work.copy(self.ctx.device)
        if checkpointing:
            checkpoint_blocks(probe)
        probe.module.train()
        return flop_counter.count(lambda: probe.loss(probe.forward()).backward())

    @cached_property
    def _check(self) -> SettingCheck:
        return SettingCheck(self.ctx, self.work)

    def _if_it_matches(self, name: str) -> Tuned | None:
        ctx, labels = self.ctx, self._labels(name)
        options = options_of(name, self.half)
        if reason := self._why_not(options):
            ctx.omit(f"{name} for {self.work.name}", reason)
            return None
        try:
            tuned = Tuned(self.work, Setting(name, (), options), ctx.device)
            if "compile" in options:
                tuned.module.train()
                ctx.record(COMPILE_TIME, tuned.compile_s(), **labels)
                train_without_dropout(tuned.module)
            results = tuned.results(self._check.reference)
        except RuntimeError as failure:
            cause = f"{str(failure).strip():.300}"
            ctx.finding(f"{self.work.name} does not run with {name}: {cause}", alarm=True)
            return None
        if not self._check.catches_control(tuned.rounding):
            ctx.omit(f"{name} for {self.work.name}", MISSED_CONTROL)
            return None
        passed = True
        for each in self._check.compare(results, tuned.rounding):
            error = worst_error(
                results.get(each.name, {}), self._check.reference.results[each.name]
            )
            ctx.record(RELATIVE_ERROR, error, **labels, tensors=each.name)
            promise = f"{each.name} as in the plain step"
            passed &= ctx.check(promise, each.error, each.tolerance, **labels)
        return tuned if passed else None

    def _why_not(self, options: dict[str, Any]) -> str | None:
        ctx = self.ctx
        if "checkpointing" in options and not blocks_of(self.work):
            return "it has no list of blocks to recompute"
        if ctx.device.type == "xla" and {"compile", "checkpointing"} & options.keys():
            return "XLA compiles each step itself, and would merge what is recomputed"
        if "autocast" not in options:
            return None
        if not devices.can_autocast(ctx.device, self.half):
            return f"{ctx.device.type} has no autocast to {self.half}"
        if {"variants", "autocast"} & ctx.configured:
            return None
        return would_overrun(ctx, self.work, self.half, _STEPS_OF_CHECKS + MIN_ROUNDS[ctx.preset])

    def _if_finite(self, name: str, tuned: Tuned) -> Step | None:
        """The step that is timed has dropout on, as in real training."""
        tuned.module.train()
        trainer, labels = tuned.trainer(), self._labels(name)
        with tuned.switches(), self._noting_compile_time(labels):
            losses = [float(trainer.step()) for _ in range(2)]
        diverged = sum(not math.isfinite(loss) for loss in losses)
        if not self.ctx.check("the loss is finite", diverged, 0, **labels):
            return None
        checkpointing = "checkpointing" in tuned.options
        if checkpointing not in self._counts:
            self._counts[checkpointing] = self._count(checkpointing=checkpointing)
        return Step(labels, tuned, trainer, self.flops, self._counts[checkpointing])

    @contextmanager
    def _noting_compile_time(self, labels: Labels) -> Iterator[None]:
        """XLA compiles a step's graphs when they first run, which is before their measurement."""
        if self.ctx.device.type != "xla":
            yield
            return
        before = xla.counters()
        yield
        self.ctx.record(COMPILE_TIME, (xla.counters() - before).compile_s, **labels)

    def _labels(self, name: str) -> Labels:
        return {"model": self.work.name, "variant": name}
