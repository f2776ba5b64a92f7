"""Checks that a setting keeps a step's results, and that this check catches a planted fault."""

from functools import cache, cached_property

import torch

from torchrig.checks.step import GRADIENTS, Comparison, StepReference, StepResults
from torchrig.core.record import Labels
from torchrig.features.training.settings import DEFAULTS, Tuned
from torchrig.models.tensor_values import dtype_name
from torchrig.models.workload import Workload
from torchrig.models.zero_weights import NEGLIGIBLE, perturbed_note, set_weights, values_for_zeros
from torchrig.worker.context import Context


class SettingCheck:
    """Compares a step under any setting with the model's plain step.

    `rounding` is the coarsest dtype in the compared step, which decides how much error is allowed.
    Call `catches_control(rounding)` before trusting a comparison in that dtype.
    """

    def __init__(self, ctx: Context, work: Workload) -> None:
        self.ctx = ctx
        self.work = work

        # A weight of zeros would hide any fault in the layers whose output it multiplies.
        checked = work.copy()
        perturbed = values_for_zeros(checked.module, NEGLIGIBLE)
        if perturbed:
            set_weights(checked.module, perturbed)
            ctx.finding(perturbed_note(work.name, list(perturbed)))
        self.reference = StepReference(checked, ctx.device)
        self.catches_control = cache(self._run_control)  # so the control runs once for each dtype

    def compare(self, results: StepResults, rounding: torch.dtype) -> list[Comparison]:
        """Return the worst output, gradient and update, each named by its kind."""
        return [
            self.reference.compare(name=kind, kind=kind, actual=results, rounding=rounding)
            for kind in self.reference.results
        ]

    def _run_control(self, rounding: torch.dtype) -> bool:
        """Whether doubled gradients are caught, under the allowance for this precision."""
        ctx = self.ctx
        model = self.work.name
        labels: Labels = {} if rounding == self.work.dtype else {"precision": dtype_name(rounding)}
        noisy = self.reference.too_noisy(rounding)
        if noisy:
            total = len(self.reference.results[GRADIENTS])
            ctx.finding(
                f"{model}: {len(noisy)} of its {total} gradients, such as that of {noisy[0]}, are "
                f"so noisy in {dtype_name(rounding)} that the step check could miss an error of "
                "100% in them. The `accuracy` experiment checks each layer alone."
            )

        worst = self.reference.compare("", GRADIENTS, self._doubled_results, rounding=rounding)
        return ctx.check(
            "gradients doubled", worst.error, worst.tolerance, control=True, model=model, **labels
        )

    @cached_property
    def _doubled_results(self) -> StepResults:
        return Tuned(self.work, DEFAULTS, self.ctx.device).results(self.reference, loss_factor=2)
