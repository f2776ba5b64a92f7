"""What watching costs a script, whether its time is the script's own, and its verdicts on ratios.

A process takes seconds to start, so the 20 trials of the verdicts share one pool of rounds. Each
trial draws rounds from it in a random order, until the experiment's own rule would stop.
"""

import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.studies import snakemake, study
from torchrig.core import stats
from torchrig.features.script.rounds import has_enough_rounds
from torchrig.features.script.steps import WARM_UP_STEPS

SCRIPT = Path(__file__).with_name("timed_script.py")
PAIRS, POOL, TRIALS = 4, 32, 20


def own_step_s(clock: Path) -> float:
    stamps = [float(line) for line in clock.read_text().split()][WARM_UP_STEPS - 1 :][:51]
    return statistics.fmean(b - a for a, b in itertools.pairwise(stamps))


def watched_step_s(words: list[str]) -> float:
    command = [sys.executable, "-m", "torchrig", "script", "--json", "--", *words]
    rows = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))["rows"]
    return float(next(row["value"] for row in rows if row["metric"] == "time"))


def overhead(clock: Path) -> None:
    slowdowns, agreements = [], []
    words = [sys.executable, str(SCRIPT), "1", "19", str(clock)]
    for _ in range(PAIRS):
        subprocess.run(words, check=True)
        bare_s = own_step_s(clock)
        reported_s = watched_step_s(words)
        slowdowns.append(own_step_s(clock) / bare_s)
        agreements.append(reported_s / own_step_s(clock))
    print(f"A step of {1e3 * bare_s:.1f} ms, watched over bare: {stats.estimate(slowdowns)}")
    agreements.append(watched_step_s([*words[:2], "800", "0", str(clock)]) / own_step_s(clock))
    print(f"Reported over its own clock: {min(agreements):.4f} to {max(agreements):.4f}")


def verdicts() -> None:
    batches = {"baseline": 400, "equal": 400, "more": 420}
    commands = {name: f"python train.py {size} 0 /dev/null" for name, size in batches.items()}
    entry = {"commands": commands, "processes": POOL}
    with study(json.dumps({"threads": 1, "experiments": {"script": entry}})) as folder:
        shutil.copy(SCRIPT, folder / "train.py")
        snakemake(folder, "script")
        rows: list[Any] = json.loads((folder / "results/script/record.json").read_text())["rows"]
    rng = random.Random(0)
    for row in (row for row in rows if row["metric"] == "time_ratio"):
        found = []
        for _ in range(TRIALS):
            order, count = rng.sample(row["samples"], POOL), 0
            while not has_enough_rounds([order[:count]]):
                count += 1
            ratio = stats.estimate(order[:count], [1] * count)
            found.append(stats.verdict(ratio.value, ratio.low, ratio.high))
        tally = {verdict: found.count(verdict) for verdict in sorted(set(found))}
        spread = statistics.stdev(row["samples"])
        print(f"{row['labels']['command']}: {row['value']:.3f}, spread {spread:.1%}: {tally}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch) / "clock")
    verdicts()
