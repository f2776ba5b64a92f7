"""How often the compare names a planted fault first, beside two fixed-threshold rules."""

import argparse
import itertools
from collections import Counter
from collections.abc import Callable

import torch

import torchrig
from benchmarks import faults
from benchmarks.subjects import SUBJECTS
from torchrig.features.accuracy.diagnosis import Diagnosis, Difference


def first_past(threshold: Callable[[Difference], bool]) -> Callable[[Diagnosis], list[str]]:
    """Make a rule that names the first tensor past a threshold.

    A bad output gradient is blamed on the next call.
    """

    def name(diagnosis: Diagnosis) -> list[str]:
        order = [(call.name, call.call) for call in diagnosis.calls]
        for row in filter(threshold, diagnosis.end_to_end):
            if row.kind != "output gradient":
                return [row.name]
            return [order[min(order.index((row.name, row.call)) + 1, len(order) - 1)][0]]
        return []

    return name


RULES = {
    "torchrig.compare": lambda diagnosis: diagnosis.culprits,
    "l1 * relative > 10": first_past(lambda row: row.l1 * row.relative > 10),
    "cosine < 0.99 or largest error > 1e-3": first_past(
        lambda r: r.cosine < 0.99 or r.maximum > 1e-3
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    for autocast in (None, torch.bfloat16):
        named, innocent, alarms, runs = Counter[str](), Counter[str](), Counter[str](), 0
        for subject, seed in itertools.product(SUBJECTS, seeds):
            torch.manual_seed(seed)
            model, inputs = SUBJECTS[subject]()
            healthy = torchrig.compare(model, None, inputs, autocast=autocast)
            alarms.update(rule for rule, names in RULES.items() if names(healthy))
            for alarm in [*healthy.faults[:1], *healthy.skipped]:
                print(f"  alarm on healthy {subject}, seed {seed}: {alarm}")
            for fault in faults.FAULTS:
                if (case := faults.plant(subject, fault, seed)) is None:
                    continue
                found = torchrig.compare(
                    case.reference,
                    case.candidate,
                    case.inputs,
                    autocast=autocast,
                    candidate_optimizer=faults.loses_strided_updates,
                )
                runs += 1
                named.update(
                    rule for rule, names in RULES.items() if names(found)[:1] == [case.site]
                )
                innocent.update(
                    rule for rule, names in RULES.items() if set(names(found)) - {case.site}
                )
                if found.culprits != [case.site]:
                    print(
                        f"  {subject}, seed {seed}, {fault} in {case.site}: named {found.culprits}"
                    )
        for rule in RULES:
            print(
                f"{autocast or torch.float32}, {rule}: named first {named[rule]}/{runs}, named an"
                f" innocent module {innocent[rule]}/{runs}, alarms on healthy models"
                f" {alarms[rule]}/{len(SUBJECTS) * len(seeds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
