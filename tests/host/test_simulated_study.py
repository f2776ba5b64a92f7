"""The default study and a script, from the config to the report, on simulated GPUs."""

import sys

import pytest
import yaml
from jobs import gpu_variables
from studies import ROOT, torchrig

pytestmark = pytest.mark.slow
TRAIN = """
import torch
model = torch.nn.Linear(64, 64).to("gpu")
optimizer = torch.optim.Adam(model.parameters())
while True:
    model(torch.randn(8, 64).to("gpu")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.parametrize("gpus", [1, 2])
def test_the_default_study_and_a_script_pass(folder, tmp_path, gpus):
    entries = yaml.safe_load((ROOT / "config/config.yaml").read_text())["experiments"]
    entries["script"] = {"commands": {"mine": "python train.py"}}
    folder.write("train.py", TRAIN)
    folder.config(yaml.safe_dump({"experiments": entries}), "preset: smoke\nruntime: host\n")
    folder.run("report", env=gpu_variables(tmp_path, gpus, exclusive=gpus == 1))

    for name in entries:
        record = folder.record(name)
        assert record["status"] == "ok", record["reason"]
        assert not [finding for finding in record["findings"] if finding["alarm"]], name
        places = [
            [rank["device"] for rank in part["ranks"]] for part in record["environment"]["parts"]
        ]
        if "parallel" not in name and name != "collectives":
            assert places == [["gpu:0"]]
        else:
            assert places == ([["gpu:0", "gpu:1"]] if gpus == 2 else [["gpu:0"], ["cpu", "cpu"]])

    strategies = {row["labels"].get("strategy") for row in folder.record("data_parallel")["rows"]}
    assert "fsdp2" in strategies and ("nn.DataParallel" in strategies) == (gpus == 2)
    assert "Memory by source" in (folder.results / "report.md").read_text()


def test_the_command_shows_the_sources_of_memory_and_no_leak_of_ours(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(TRAIN)
    for name, value in gpu_variables(tmp_path).items():
        monkeypatch.setenv(name, value)
    words = ["script", "--steps", 10, "--", sys.executable, "train.py"]
    said = torchrig(*words, cwd=tmp_path, torch=True)
    table = said.partition("Memory by source")[2].partition("\n\n")[0]
    assert "train.py:3" in table and "grows" not in said
