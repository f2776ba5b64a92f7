"""Runs inside the script: tells an evaluation from training work that needs no gradients.

Both are forward passes with no backward. A rollout, a teacher's prediction or a generated answer is
part of training, and a validation is not. Eval mode alone does not tell them apart, since rollouts
often run in it and validations often do not. So a pass is also judged by its first sample: a
rollout's samples are trained on afterwards, and a validation set's samples come back unchanged.

Samples are compared on their device, and the answers are read only after the timed steps.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

# The samples of this many passes are looked for. A step may hold a rollout and two evaluations.
_RECENT_PASSES = 3
_FEATURES = 64  # about this many features of a float sample are compared
_SHORTEST_PROMPT = 4  # tokens. Most texts begin with the same token or two


@dataclass(eq=False)
class ForwardPass:
    """A step's calls of one module in one mode, with no backward to follow."""

    source: Hashable  # the same for the passes of that module and mode in all steps
    is_in_eval_mode: bool
    follows_eval_call: bool  # the script called eval() in this step, and not only at its start
    is_batch: bool  # it had several samples at once
    sample: Tensor | None  # its first, for as long as the pass is recent
    # These two may be tensors on the device, so that setting them does not wait for it.
    is_trained_on: Tensor | bool = False  # its sample was among a later training pass's inputs
    comes_back: Tensor | bool = False  # another pass began with the same sample

    def is_evaluation(self, *, is_in_every_step: bool) -> bool:
        """Judge the pass. In doubt it is training work, so that no such work is lost."""
        asked_for_eval = self.follows_eval_call and self.is_in_eval_mode
        if asked_for_eval and self.is_batch and self.comes_back:
            return True  # a fixed set, which may be the training set itself
        if self.is_trained_on or is_in_every_step:
            return False
        return self.is_in_eval_mode or bool(self.comes_back)


class RecentPasses:
    """Looks for the latest passes' samples in the inputs that follow."""

    def __init__(self) -> None:
        self._passes: deque[ForwardPass] = deque()

    def add(
        self,
        source: Hashable,
        inputs: Tensor | None,
        *,
        is_in_eval_mode: bool,
        follows_eval_call: bool,
    ) -> ForwardPass:
        """Return a new pass, and note whether a recent one began with the same sample."""
        rows = _comparable_rows(inputs)
        new = ForwardPass(
            source,
            is_in_eval_mode=is_in_eval_mode,
            follows_eval_call=follows_eval_call,
            is_batch=rows is not None and len(rows) > 1,
            sample=None if rows is None else rows[0].clone(),
        )
        for earlier in self._passes:
            if rows is not None and earlier.sample is not None:
                is_same = _contains_sample(rows[:1], earlier.sample)
                earlier.comes_back = earlier.comes_back | is_same
                new.comes_back = new.comes_back | is_same

        self._passes.append(new)
        if len(self._passes) > _RECENT_PASSES:
            self._passes.popleft().sample = None
        return new

    def note_training_inputs(self, inputs: Tensor | None) -> None:
        """Mark the recent passes whose samples are among these inputs as trained on."""
        rows = _comparable_rows(inputs) if self._passes else None
        if rows is None:
            return
        for earlier in self._passes:
            if earlier.sample is not None:
                is_among_inputs = _contains_sample(rows, earlier.sample)
                earlier.is_trained_on = earlier.is_trained_on | is_among_inputs


def _comparable_rows(inputs: Tensor | None) -> Tensor | None:
    """Return a row for each sample: all of its tokens, or an even spread of its features."""
    if type(inputs) is not Tensor or inputs.layout != torch.strided or inputs.numel() == 0:
        return None
    rows = torch.atleast_2d(inputs.detach()).flatten(1)
    if rows.is_floating_point():
        return rows[:, :: max(1, rows.shape[1] // _FEATURES)]
    return rows


def _contains_sample(rows: Tensor, sample: Tensor) -> Tensor | bool:
    """Whether `sample` is one of `rows`. A prompt is in a row of tokens that begins with it."""
    if rows.dtype != sample.dtype or rows.device != sample.device:
        return False
    if not rows.is_floating_point() and len(sample) >= _SHORTEST_PROMPT:
        rows = rows[:, : len(sample)]
    if rows.shape[1] != len(sample):
        return False
    return (rows == sample).all(dim=1).any()
