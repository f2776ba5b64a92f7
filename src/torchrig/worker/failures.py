"""Lets a job go on when one of its models fails, or when a part of it does not fit in memory.

A failure costs only its own rows. The record names it in an alarm, and lists what was left out. It
still ends the job in three cases: the config is wrong, the device's context is lost, or one of
several ranks fails where the others may be waiting for it.
"""

import gc
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from torchrig.core.errors import RigError, describe_error
from torchrig.core.record import Record
from torchrig.hardware import devices
from torchrig.params import BUILTIN_MODELS

T = TypeVar("T")


@dataclass
class Failures:
    """Catches the errors that one rank's job can survive, and notes them in its record."""

    device: torch.device
    record: Record  # this rank's
    gather: Callable[[Any], list[Any]]
    is_only_rank: bool
    stands_in: bool  # these are CPU ranks in place of missing GPUs
    asked_models: list[str] = field(default_factory=list)  # those that it has tried to load
    errors: dict[str, Exception] = field(default_factory=dict)  # each model's first error

    @contextmanager
    def of_model(self, model: str, part: str | None = None) -> Iterator[None]:
        """Leave this context early if the model fails. `part` names what it was being used for."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RigError) or not self._can_go_on():
                raise
            self._note_failure(model, part, error)

    @contextmanager
    def out_of_memory(self, what: str) -> Iterator[None]:
        """Leave this context early if memory runs out, and list `what` as left out."""
        try:
            yield
        except RuntimeError as error:
            if not devices.is_out_of_memory(error) or not self._can_go_on():
                raise
            self._omit(what, f"it ran out of memory ({describe_error(error)})")
            self._free_memory(error)

    def try_on_all_ranks(self, model: str, call: Callable[[], T]) -> T | None:
        """Return the result of `call`, or None on every rank if it fails on any.

        Every rank must call this, and `call` must not wait for other ranks once it may have failed.
        """
        result = None
        own_error = None
        try:
            result = call()
        except Exception as error:
            # On CPU ranks that stand in, even a RigError costs only this model's rows.
            is_fatal_refusal = isinstance(error, RigError) and not self.stands_in
            if devices.is_lost(self.device) or is_fatal_refusal:
                raise
            own_error = error

        texts = [text for text in self.gather(own_error and describe_error(own_error)) if text]
        if not texts:
            return result
        self._note_failure(model, None, own_error or RuntimeError(texts[0]))
        return None

    def time_what_fits(
        self,
        time: Callable[[dict[Any, Any]], T],
        variants: dict[Any, Any],
        name: Callable[[Any], str],
    ) -> T | None:
        """Time the variants together, and drop the last one for as long as memory runs out.

        A dropped variant is deleted from `variants`, which frees its memory if nothing else holds
        it. `name` words a variant's key for the record. The result is None if none fits.
        """
        while variants:
            with self.out_of_memory(name(list(variants)[-1])):
                return time(variants)
            variants.popitem()  # reached only if memory ran out
            self._free_memory()
        return None

    def error_that_ends_the_job(self, models_with_rows: set[str]) -> Exception | None:
        """Return an error if none of the models that the job is about has given a row.

        A job is about the user's own models, or about the built-in ones if it has no others.
        """
        own_models = [name for name in self.asked_models if name not in BUILTIN_MODELS]
        subjects = own_models or self.asked_models
        if models_with_rows.isdisjoint(subjects):
            return next((self.errors[name] for name in subjects if name in self.errors), None)
        return None

    def _can_go_on(self) -> bool:
        return self.is_only_rank and not devices.is_lost(self.device)

    def _note_failure(self, model: str, part: str | None, error: Exception) -> None:
        traceback.print_exception(error)
        self.errors.setdefault(model, error)
        what = f"{part} for {model}" if part else model
        if self.stands_in:
            self._omit(
                what, f"it does not run on the CPU ranks that stand in ({describe_error(error)})"
            )
        else:
            verb = "ran out of memory" if devices.is_out_of_memory(error) else "failed"
            self._omit(what, f"it {verb} ({describe_error(error)})")
            text = f"There are no rows of {what}, since it {verb}: {describe_error(error)}."
            self.record["findings"].append({"text": text, "alarm": True})
        self._free_memory(error)

    def _omit(self, what: str, reason: str) -> None:
        self.record["omitted"].append({"what": what, "reason": reason})

    def _free_memory(self, error: BaseException | None = None) -> None:
        if error:
            traceback.clear_frames(error.__traceback__)  # their variables hold the activations
        gc.collect()
        devices.release_cache(self.device)
