"""Screens settings against torch's defaults, and confirms those that look faster."""

from torchrig.core.metrics import COMPILE_TIME
from torchrig.core.record import MISSED_CONTROL, Labels
from torchrig.features.training.setting_check import SettingCheck
from torchrig.features.training.settings import DEFAULTS, Setting, Tuned, combine
from torchrig.models.workload import Workload
from torchrig.worker.context import BUDGET_S, Context

PROMISING = 0.95  # a time ratio under this earns a second measurement, whatever its interval


class Tuner:
    def __init__(self, ctx: Context, work: Workload) -> None:
        self.busy = False  # during either measurement, after which nothing is recommended
        self._own_plans = False
        self.ctx, self.work, self._check = ctx, work, SettingCheck(ctx, work)
        self._check.catches_control(work.dtype)

    def screen(self, settings: list[Setting]) -> list[Setting]:
        """The settings that keep the results and look faster."""
        # cudnn_benchmark needs a thread of its own. All get one, so that it favours no setting.
        self._own_plans = any("cudnn_benchmark" in setting.options for setting in settings)
        variants = {DEFAULTS.name: self._tuned(DEFAULTS).variant()}
        matching = []
        for setting in settings:
            if tuned := self._if_it_matches(setting):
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
        """The best of several noisy times is biased, so each winner is measured a second time."""
        if not winners:
            return DEFAULTS
        ctx, rivals = self.ctx, list(winners)
        fresh = {s.name: self._tuned(s).variant() for s in [DEFAULTS, *winners]}
        together = combine(winners)
        if len(winners) > 1 and (tuned := self._if_it_matches(together)):
            fresh[together.name] = tuned.variant()
            rivals.append(together)
        budget_s = 2 * BUDGET_S[ctx.preset]
        timings = ctx.measure(fresh, budget_s, model=self.work.name, part="confirmation")
        if timings.busy:
            self.busy = True
            return DEFAULTS
        ratios = {setting.name: timings.ratio(setting.name, DEFAULTS.name) for setting in rivals}
        confirmed = [setting for setting in rivals if ratios[setting.name].verdict == "faster"]
        # A combination can win although one of its settings does nothing, so each must win alone.
        if not all(setting in confirmed for setting in winners):
            confirmed = [setting for setting in confirmed if setting in winners]
        return min(confirmed, key=lambda setting: ratios[setting.name].value, default=DEFAULTS)

    def _tuned(self, setting: Setting) -> Tuned:
        return Tuned(self.work, setting, self.ctx.device, own_plans=self._own_plans)

    def _if_it_matches(self, setting: Setting) -> Tuned | None:
        ctx, model = self.ctx, self.work.name
        labels: Labels = {"model": model, "variant": setting.name}
        try:
            tuned = self._tuned(setting)
            if setting.name == "compile":
                ctx.record(COMPILE_TIME, tuned.compile_s(), **labels)
            results = tuned.results(self._check.reference)
        except RuntimeError as failure:
            ctx.omit(f"{setting.name} for {model}", f"it fails: {str(failure).strip():.200}")
            return None
        if not self._check.catches_control(tuned.rounding):
            ctx.omit(f"{setting.name} for {model}", MISSED_CONTROL)
            return None
        comparisons = self._check.compare(results, tuned.rounding)
        worst = max(comparisons, key=lambda each: each.error / each.tolerance)
        tensor, matches = getattr(worst.error, "tensor", ""), worst.error <= worst.tolerance
        line = {"worst": worst.name, "tensor": tensor, "error": worst.error}
        line |= {"allowed": worst.tolerance, "matches": matches}
        ctx.table("Results against the defaults", [labels | line])
        if matches:
            return tuned
        ctx.finding(
            f"{setting.name} changes the {worst.name} of {model} by {worst.error:.2g} in {tensor}, "
            f"where rounding explains {worst.tolerance:.2g}. It was not timed.",
            alarm=True,
        )
        return None
