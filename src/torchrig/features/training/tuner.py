"""Screens settings against torch's defaults, and confirms those that look faster."""

from torchrig.core.metrics import COMPILE_TIME
from torchrig.core.record import MISSED_CONTROL, Labels
from torchrig.features.training.setting_check import SettingCheck
from torchrig.features.training.settings import DEFAULTS, Setting, Tuned, combine
from torchrig.hardware import devices
from torchrig.models.workload import Workload
from torchrig.worker.context import BUDGET_S, Context

PROMISING = 0.95  # a time ratio under this earns a second measurement, whatever its interval


class Tuner:
    """Finds the fastest setting for one model. Call `screen`, and give its result to `confirm`."""

    def __init__(self, ctx: Context, work: Workload) -> None:
        self.busy = False  # other programs disturbed a measurement, so nothing is recommended
        self.ctx = ctx
        self.work = work
        self._own_plans = False
        self._check = SettingCheck(ctx, work)
        self._check.catches_control(work.dtype)  # records the control, even if no setting is tried

    def screen(self, settings: list[Setting]) -> list[Setting]:
        """Return the settings that keep the results and look faster."""
        # cudnn_benchmark takes effect only on a thread of its own; see `Tuned`. Every setting then
        # gets such a thread, so that all are timed alike.
        self._own_plans = any("cudnn_benchmark" in setting.options for setting in settings)
        variants = {DEFAULTS.name: self._build(DEFAULTS).variant()}
        matching = []
        for setting in settings:
            tuned = self._build_and_check(setting)
            if tuned:
                variants[setting.name] = tuned.variant()
                matching.append(setting)

        timings = self.ctx.measure(variants, model=self.work.name, part="screening")
        if timings.busy:
            self.busy = True
            return []

        winners = []
        for setting in matching:
            ratio = timings.ratio(setting.name, DEFAULTS.name)
            if ratio.verdict == "faster" or ratio.value < PROMISING:
                winners.append(setting)
        return winners

    def confirm(self, winners: list[Setting]) -> Setting:
        """Time the winners again, alone and combined, and return the fastest that is confirmed.

        The best of several noisy times is biased, so the screening alone recommends nothing.
        """
        if not winners:
            return DEFAULTS
        rivals = list(winners)
        variants = {setting.name: self._build(setting).variant() for setting in [DEFAULTS, *rivals]}
        if len(winners) > 1:
            combined = combine(winners)
            tuned = self._build_and_check(combined)
            if tuned:
                variants[combined.name] = tuned.variant()
                rivals.append(combined)

        budget_s = 2 * BUDGET_S[self.ctx.preset]
        timings = self.ctx.measure(variants, budget_s, model=self.work.name, part="confirmation")
        if timings.busy:
            self.busy = True
            return DEFAULTS

        ratios = {setting.name: timings.ratio(setting.name, DEFAULTS.name) for setting in rivals}
        confirmed = [setting for setting in rivals if ratios[setting.name].verdict == "faster"]
        # A combination can be faster although one of its settings does nothing. So it is dropped
        # unless each of its settings is confirmed alone.
        if not all(setting in confirmed for setting in winners):
            confirmed = [setting for setting in confirmed if setting in winners]
        return min(confirmed, key=lambda setting: ratios[setting.name].value, default=DEFAULTS)

    def _build(self, setting: Setting) -> Tuned:
        return Tuned(self.work, setting, self.ctx.device, own_plans=self._own_plans)

    def _build_and_check(self, setting: Setting) -> Tuned | None:
        """Return the step under this setting, unless it fails or changes the results."""
        ctx = self.ctx
        model = self.work.name
        labels: Labels = {"model": model, "variant": setting.name}
        try:
            tuned = self._build(setting)
            if setting.name == "compile":
                ctx.record(COMPILE_TIME, tuned.compile_s(), **labels)
            results = tuned.results(self._check.reference)
        except RuntimeError as failure:
            if devices.is_lost(ctx.device):
                raise
            ctx.omit(f"{setting.name} for {model}", f"it fails: {str(failure).strip():.200}")
            return None
        if not self._check.catches_control(tuned.rounding):
            ctx.omit(f"{setting.name} for {model}", MISSED_CONTROL)
            return None

        comparisons = self._check.compare(results, tuned.rounding)
        worst = max(comparisons, key=lambda compared: compared.error / compared.tolerance)
        tensor = getattr(worst.error, "tensor", "")  # a TensorError names its tensor
        matches = worst.error <= worst.tolerance
        line = {
            "worst": worst.name,
            "tensor": tensor,
            "error": worst.error,
            "allowed": worst.tolerance,
            "matches": matches,
        }
        ctx.table("Results against the defaults", [labels | line])
        if matches:
            return tuned
        ctx.finding(
            f"{setting.name} changes the {worst.name} of {model} by {worst.error:.2g} in {tensor}, "
            f"where rounding explains {worst.tolerance:.2g}. It was not timed.",
            alarm=True,
        )
        return None
