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


def first_past(is_past: Callable[[Difference], bool]) -> Callable[[Diagnosis], list[str]]:
    """Make a rule that names the module of the first tensor that is past a threshold.

    A bad output gradient is blamed on the next call, whose backward made it.
    """

    def name_culprits(diagnosis: Diagnosis) -> list[str]:
        row = next((row for row in diagnosis.end_to_end if is_past(row)), None)
        if row is None:
            return []
        if row.kind != "output gradient":
            return [row.name]
        order = [(call.name, call.call) for call in diagnosis.calls]
        next_index = min(order.index((row.name, row.call)) + 1, len(order) - 1)
        return [diagnosis.calls[next_index].name]

    return name_culprits


RULES = {
    "torchrig.compare": lambda diagnosis: diagnosis.culprits,
    "l1 * relative > 10": first_past(lambda row: row.l1 * row.relative > 10),
    "cosine < 0.99 or largest error > 1e-3": first_past(
        lambda row: row.cosine < 0.99 or row.maximum > 1e-3
    ),
}


def count_false_alarms(autocast: torch.dtype | None, seeds: list[int]) -> Counter[str]:
    """For each rule, the number of healthy models in which it names a module."""
    alarms = Counter[str]()
    for subject, seed in itertools.product(SUBJECTS, seeds):
        torch.manual_seed(seed)
        model, inputs = SUBJECTS[subject]()
        diagnosis = torchrig.compare(model, None, inputs, autocast=autocast)
        for rule, name_culprits in RULES.items():
            alarms[rule] += bool(name_culprits(diagnosis))
        for alarm in [*diagnosis.faults[:1], *diagnosis.skipped]:
            print(f"  alarm on healthy {subject}, seed {seed}: {alarm}")
    return alarms


def score_rules(autocast: torch.dtype | None, seeds: list[int]) -> None:
    alarms = count_false_alarms(autocast, seeds)
    named_first = Counter[str]()
    named_innocent = Counter[str]()
    runs = 0
    for subject, seed, fault in itertools.product(SUBJECTS, seeds, faults.FAULTS):
        case = faults.plant(subject, fault, seed)
        if case is None:
            continue
        diagnosis = torchrig.compare(
            case.reference,
            case.candidate,
            case.inputs,
            autocast=autocast,
            candidate_optimizer=faults.loses_strided_updates,
        )
        runs += 1
        for rule, name_culprits in RULES.items():
            culprits = name_culprits(diagnosis)
            named_first[rule] += culprits[:1] == [case.site]
            named_innocent[rule] += bool(set(culprits) - {case.site})
        if diagnosis.culprits != [case.site]:
            print(f"  {subject}, seed {seed}, {fault} in {case.site}: named {diagnosis.culprits}")

    for rule in RULES:
        print(
            f"{autocast or torch.float32}, {rule}: named first {named_first[rule]}/{runs}, named an"
            f" innocent module {named_innocent[rule]}/{runs}, alarms on healthy models"
            f" {alarms[rule]}/{len(SUBJECTS) * len(seeds)}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    for autocast in (None, torch.bfloat16):
        score_rules(autocast, seeds)


if __name__ == "__main__":
    main()
