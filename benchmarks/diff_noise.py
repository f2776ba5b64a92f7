"""What `torchrig diff` calls changed between equal runs, and whether it finds a doubling."""

import argparse
import copy
from dataclasses import asdict, replace
from itertools import pairwise

from benchmarks.studies import snakemake, study
from torchrig.core import stats
from torchrig.report import diff
from torchrig.report.results.records import Results, read_folder


def doubled(found: Results) -> Results:
    records = copy.deepcopy(found.records)
    for row in (
        row for each in records.values() for row in each["rows"] if row["metric"] == "time"
    ):
        row["samples"] = [2 * sample for sample in row["samples"]]
        row |= asdict(stats.estimate(row["samples"]))
    return replace(found, records=records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", nargs="?", default="precision")
    name, runs = parser.parse_args().experiment, []
    with study(f"preset: quick\nexperiments: {{{name}: {{}}}}") as folder:
        for _ in range(11):
            snakemake(folder, name, "--force")
            runs.append(read_folder(folder))
    equal = [change for a, b in pairwise(runs) for change in diff.compare(a, b).changes]
    for kind, own in (("rows", equal), ("rows with samples", [c for c in equal if c.a["samples"]])):
        changed = sum(change.verdict not in (diff.SAME, diff.UNJUDGED) for change in own)
        print(
            f"Ten pairs of equal runs: {changed}/{len(own)} {kind} called changed"
            f" ({changed / len(own):.1%})"
        )
    planted = [
        [
            c.verdict == diff.WORSE
            for c in diff.compare(a, doubled(b)).changes
            if c.a["metric"] == "time"
        ]
        for a, b in pairwise(runs)
    ]
    print(
        f"Times doubled in the later run: found in {sum(map(any, planted))}/10 pairs, and"
        f" {sum(map(sum, planted))}/{sum(map(len, planted))} rows"
    )


if __name__ == "__main__":
    main()
