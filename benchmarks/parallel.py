"""Our parallel steps against bare ones, 1F1B against its prediction, and how fast ranks start."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.studies import snakemake, study
from torchrig.core import formatting, record, stats
from torchrig.core.spec import Spec
from torchrig.worker.launch import run_group
from torchrig.worker.rank import Group

ENTRIES = {
    "bare": {"uses": str(Path(__file__).with_name("bare_parallel.py"))},
    "model_parallel": {"model": "resnet50", "schedules": "1f1b"},
}


def group_starts_s() -> list[float]:
    """Time two ranks from launch to exit, with one collective in between."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "meet.py"
        file.write_text("def run(ctx):\n    ctx.gather(0)\n")
        spec = Spec("meet", str(file), folder, folder, ranks=2)
        durations_s = []
        for index in range(4):
            start = time.monotonic()
            results = run_group(
                spec, Group("cpu", 2, "smoke", folder, f"{folder}/{index}"), start + 60
            )
            assert [result["status"] for result in results] == ["ok", "ok"]
            durations_s.append(time.monotonic() - start)
    return durations_s


def main() -> None:
    print("Groups start and end in", ", ".join(f"{seconds:.2f} s" for seconds in group_starts_s()))

    config = {"preset": "quick", "runtime": "host", "experiments": ENTRIES}
    with study(json.dumps(config)) as folder:
        snakemake(folder, *ENTRIES)
        bare_rows = record.read(folder / "results/bare/record.json")["rows"]
        pipeline_rows = record.read(folder / "results/model_parallel/record.json")["rows"]

    for row in rows_of(bare_rows, "time_ratio"):
        print(f"{row['labels']['strategy']}, ours over bare: {formatting.cell(row)}")

    times = rows_of(pipeline_rows, "time")
    for predicted in rows_of(pipeline_rows, "predicted_time"):
        (measured,) = [row for row in times if row["labels"] == predicted["labels"]]
        ratio = stats.paired_ratio(measured["samples"], predicted["samples"])
        print(
            f"{formatting.label_text(measured['labels'])}, measured over predicted:"
            f" {formatting.cell(vars(ratio))}"
        )


def rows_of(rows: list[record.Row], metric: str) -> list[record.Row]:
    return [row for row in rows if row["metric"] == metric]


if __name__ == "__main__":
    main()
