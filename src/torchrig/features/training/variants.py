"""Variants of a model's training step, such as autocast, each checked against the plain step."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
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

_STEPS_OF_CHECKS = 5  # about how many steps a variant runs before it is timed


def options_of(variant: str, half: torch.dtype) -> dict[str, Any]:
    """Return the options of a Setting for a name such as `autocast+compile`."""
    return {name: half if name == "autocast" else True for name in variant.split("+")}


@dataclass(frozen=True, eq=False)
class Step:
    """One model under one variant, ready to be timed."""

    labels: Labels
    tuned: Tuned
    trainer: Trainer
    flops: int  # the model's own, so that recomputation is not counted as work done
    count: FlopCount = field(default_factory=FlopCount)  # this variant's, with any recomputation

    @property
    def executed_flops(self) -> int:
        return self.flops + self.count.recomputed.total()

    @property
    def variant(self) -> Variant:
        """The step in the form that `ctx.time` takes."""
        return Variant(self.trainer.step, context=self.tuned.switches)


class Variants:
    """Builds one model's steps, and leaves out each that fails a check or cannot run here."""

    def __init__(self, ctx: Context, work: Workload, half: torch.dtype) -> None:
        self.ctx = ctx
        self.work = work
        self.half = half
        train_without_dropout(work.module)
        plain_count = self._count_flops(checkpointing=False)
        self.flops = plain_count.model
        self._counts = {False: plain_count}  # by whether the step has checkpointing

    def steps(self, names: list[str], optimizers: list[OptimizerChoice]) -> Iterator[Step]:
        """Yield the plain step, the named variants, and the plain step with each optimizer."""
        plain = self._prepare_step(PLAIN, Tuned(self.work, DEFAULTS, self.ctx.device))
        if not plain:
            return
        yield plain

        for name in dict.fromkeys(names):
            self.ctx.progress(f"{self.work.name}: {name}")
            yield from self._variant_step(name, partial(self._build_and_check, name))

        for optimizer in optimizers:
            work = replace(self.work, optimizer=optimizer)
            build = partial(Tuned, work, DEFAULTS, self.ctx.device)
            yield from self._variant_step(str(optimizer), build)

    def _variant_step(self, name: str, build: Callable[[], Tuned | None]) -> list[Step]:
        """Return a list of the variant's step, which is empty if it fails or fails a check."""
        with self.ctx.failures.of_model(self.work.name, part=name):
            tuned = build()
            step = self._prepare_step(name, tuned) if tuned else None
            return [step] if step else []
        return []  # the context has recorded an error, and swallowed it

    def _count_flops(self, *, checkpointing: bool) -> FlopCount:
        """Count on a copy, since a compiled step would run eagerly under the counter."""
        probe = self.work.copy(self.ctx.device)
        if checkpointing:
            checkpoint_blocks(probe)
        probe.module.train()
        return flop_counter.count(lambda: probe.loss(probe.forward()).backward())

    @cached_property
    def _check(self) -> SettingCheck:
        return SettingCheck(self.ctx, self.work)

    def _build_and_check(self, name: str) -> Tuned | None:
        """Return the variant's step, unless it is left out here or differs from the plain step."""
        ctx = self.ctx
        labels = self._labels(name)
        options = options_of(name, self.half)
        reason = self._reason_to_omit(options)
        if reason:
            ctx.omit(f"{name} for {self.work.name}", reason)
            return None

        tuned = Tuned(self.work, Setting(name, (), options), ctx.device)
        if "compile" in options:
            # The timed step has dropout on, so its compilation is the one to measure.
            tuned.module.train()
            ctx.record(COMPILE_TIME, tuned.compile_s(), **labels)
            train_without_dropout(tuned.module)
        results = tuned.results(self._check.reference)
        if not self._check.catches_control(tuned.rounding):
            ctx.omit(f"{name} for {self.work.name}", MISSED_CONTROL)
            return None

        passed = True
        for comparison in self._check.compare(results, tuned.rounding):
            kind = comparison.name
            error = worst_error(results.get(kind, {}), self._check.reference.results[kind])
            ctx.record(RELATIVE_ERROR, error, **labels, tensors=kind)
            promise = f"{kind} as in the plain step"
            passed &= ctx.check(promise, comparison.error, comparison.tolerance, **labels)
        return tuned if passed else None

    def _reason_to_omit(self, options: dict[str, Any]) -> str | None:
        ctx = self.ctx
        if "checkpointing" in options and not blocks_of(self.work):
            return "it has no list of blocks to recompute"
        if ctx.device.type == "xla" and {"compile", "checkpointing"} & options.keys():
            return "XLA compiles each step itself, and would merge what is recomputed"
        if "autocast" not in options:
            return None
        if self.work.autocast == self.half:
            return "the script's own autocast is on in the plain step and in every variant"
        if not devices.can_autocast(ctx.device, self.half):
            return f"{ctx.device.type} has no autocast to {self.half}"
        if {"variants", "autocast"} & ctx.configured:  # the user asked for it, however slow
            return None
        return would_overrun(ctx, self.work, self.half, _STEPS_OF_CHECKS + MIN_ROUNDS[ctx.preset])

    def _prepare_step(self, name: str, tuned: Tuned) -> Step | None:
        """Return the step to time, if its loss is finite. It has dropout on, as training does."""
        tuned.module.train()
        trainer = tuned.trainer()
        labels = self._labels(name)
        with tuned.switches(), self._noting_compile_time(labels):
            losses = [float(trainer.step()) for _ in range(2)]
        diverged = sum(not math.isfinite(loss) for loss in losses)
        if not self.ctx.check("the loss is finite", diverged, 0, **labels):
            return None

        checkpointing = "checkpointing" in tuned.options
        if checkpointing not in self._counts:
            self._counts[checkpointing] = self._count_flops(checkpointing=checkpointing)
        return Step(labels, tuned, trainer, self.flops, self._counts[checkpointing])

    @contextmanager
    def _noting_compile_time(self, labels: Labels) -> Iterator[None]:
        """On XLA, record how long compilation takes within this context.

        XLA compiles a step's graphs when they first run, which is before they are timed.
        """
        if self.ctx.device.type != "xla":
            yield
            return
        before = xla.counters()
        yield
        self.ctx.record(COMPILE_TIME, (xla.counters() - before).compile_s, **labels)

    def _labels(self, name: str) -> Labels:
        return {"model": self.work.name, "variant": name}
