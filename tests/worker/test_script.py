"""What `script` measures in unchanged training scripts. Sleeps give times that are known."""

import importlib.util
from unittest.mock import ANY  # a run in which the machine stalls is repeated with more steps

import pytest
import torch
from jobs import omitted, rows, value
from scripts import (
    BATCH,
    FLOPS_PER_SAMPLE,
    LOOP,
    START,
    findings,
    kinds,
    measure,
    measure_ok,
    write,
)

TORCHRUN = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {master_port}"
LOOPBACK = "GLOO_SOCKET_IFNAME=lo"


def samples_per_step(found, name="it"):
    return round(value(found, "throughput", command=name) * value(found, "time", command=name))


def assert_work(found, samples):
    assert not omitted(found)
    assert samples_per_step(found) == samples
    assert value(found, "flops_per_step") == samples * FLOPS_PER_SAMPLE


def test_a_step_has_its_phases_its_work_and_its_advice(tmp_path):
    found = measure_ok(
        tmp_path,
        """
        class Slow(Dataset):
            def __len__(self): return len(data)
            def __getitem__(self, index):
                time.sleep(0.001)
                return data[index]
        model.head.register_forward_hook(lambda *_: time.sleep(0.002))
        model.head.weight.register_hook(lambda _: time.sleep(0.004))
        optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []
        batches = iter(DataLoader(Slow(), 8))
        for step in itertools.count(1):
            for _ in range(3):
                x, y = next(batches)
                loss = F.cross_entropy(model(x), y) / 3
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(loss.item())  # the synchronisation
            kept.append(torch.zeros(2**18))
            if step == 8:
                with torch.no_grad():
                    model.eval()(-x), time.sleep(0.5), model.train()
            if step == 10:
                torch.save(model.state_dict(), "last.pt")
        """,
    )
    assert_work(found, 3 * BATCH)
    for phase, least_s in {"data": 0.024, "forward": 0.006, "backward": 0.012}.items():
        assert value(found, "phase_time", phase=phase) >= least_s
    assert value(found, "data_wait") == value(found, "phase_time", phase="data")
    phases = zip(*(row["samples"] for row in rows(found, "phase_time")), strict=True)
    assert list(map(sum, phases)) == pytest.approx(rows(found, "time")[0]["samples"], rel=1e-5)
    assert kinds(found) == {"warm-up": 5, "ordinary": ANY, "evaluation": 1, "checkpoint": 1}
    expected_mfu = 100 * 3 * BATCH * FLOPS_PER_SAMPLE / value(found, "time") / 1e11
    assert value(found, "mfu") == pytest.approx(expected_mfu, rel=1e-5)
    assert value(found, "peak_memory") > 18 * 2**20  # the kept tensors
    lines = (tmp_path / "train.py").read_text().splitlines()
    line = next(n for n, text in enumerate(lines, 1) if "the synchronisation" in text)
    assert f"in .item() at train.py:{line}" in findings(found)
    assert "loader cannot keep up" in findings(found, alarm=True)
    assert "memory grows by 1.00 MiB in every step" in findings(found, alarm=True)
    assert (tmp_path / "out/command-1/trace-rank0.json.gz").is_file()
    assert not (tmp_path / "last.pt").exists()


@pytest.mark.slow
def test_two_optimizers_a_scaler_and_workers_in_a_module(tmp_path):
    body = """
        optimizers = [torch.optim.Adam(part.parameters()) for part in (model.hidden, model.head)]
        scaler = torch.amp.GradScaler("cpu")
        for step, (x, y) in enumerate(DataLoader(data, 8, num_workers=2)):
            loss = F.cross_entropy(model(x), y) * (float("inf") if step in (7, 9) else 1)
            scaler.scale(loss).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    """
    write(tmp_path, body, "package/train.py")
    found = measure_ok(tmp_path, command="python -m package.train")
    assert_work(found, BATCH)
    assert kinds(found) == {"warm-up": 5, "ordinary": ANY, "skipped update": 4}  # two of each
    scope = {}
    with torch.random.fork_rng():
        exec(START + "x, y = data[:8]; loss = F.cross_entropy(model(x), y).item()", scope)
    assert found["tables"]["Commands"][0]["first_loss"] == pytest.approx(scope["loss"])
    assert str(tmp_path / "package/train.py") in found["sources"]
    assert "memory grows" not in findings(found)


@pytest.mark.slow
def test_recompilations_are_named_and_kept_out_of_the_time(tmp_path):
    found = measure_ok(
        tmp_path,
        """
        optimizer = torch.optim.Adam(model.parameters())
        compiled = torch.compile(model, backend="aot_eager", dynamic=False)
        update = torch.compile(optimizer.step, backend="eager")
        for step in itertools.count(1):
            x, y = data[: 5 if step == 9 else 8]
            F.cross_entropy(compiled(x), y).backward()
            update()
            optimizer.zero_grad()
        """,
    )
    assert kinds(found) == {"warm-up with compilation": 5, "ordinary": ANY, "compilation": 1}
    assert "recompiled in 1 of" in findings(found, alarm=True)
    assert "expected 8, actual 5" in findings(found)
    steps = found["tables"]["Commands"][0]["steps"]
    mean_batch = (BATCH * (steps - 1) + 5) / steps
    assert value(found, "flops_per_step") == round(mean_batch * FLOPS_PER_SAMPLE)
    assert value(found, "phase_time", phase="forward") > 0
    assert list(omitted(found)) == ["data_wait of it"]
    assert "taken to have 8 samples" in findings(found)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", ["DistributedDataParallel(model)", "fully_shard(model)"])
def test_the_slowest_rank_sets_the_time_and_is_named(tmp_path, wrap):
    body = f"""
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel
        torch.distributed.init_process_group("gloo")
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in DataLoader(data, 8, sampler=DistributedSampler(data)):
            time.sleep(0.05 * torch.distributed.get_rank())
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    found = measure_ok(tmp_path, body, f"{LOOPBACK} {TORCHRUN} train.py")
    assert_work(found, 2 * BATCH)
    assert value(found, "time") >= 0.05
    assert "rank 1 is a straggler" in findings(found, alarm=True)
    assert "same inputs" not in findings(found)
    assert len(list(tmp_path.glob("out/command-1/trace-*"))) == 2


ACCELERATE = """
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 8))
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
"""
TRAINER = """
    from transformers import Trainer, TrainingArguments
    class WithLoss(Net):
        def forward(self, x, labels):
            return {"loss": F.cross_entropy(super().forward(x), labels)}
    options = {"gradient_accumulation_steps": 2, "save_steps": 9, "use_cpu": True}
    arguments = TrainingArguments("runs", per_device_train_batch_size=8, **options)
    Trainer(WithLoss(), arguments, train_dataset=[{"x": x, "labels": y} for x, y in data]).train()
"""
LIGHTNING = """
    import lightning
    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
        def training_step(self, batch, _):
            return F.cross_entropy(self.model(batch[0]), batch[1])
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())
    trainer = lightning.Trainer(accelerator="cpu", accumulate_grad_batches=2, max_epochs=1)
    trainer.fit(Task(), DataLoader(data, 8))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "body", "launcher"),
    [
        ("accelerate", ACCELERATE, "accelerate launch --cpu --num_processes 1"),
        ("transformers", TRAINER, "python"),
        ("lightning", LIGHTNING, "python"),
    ],
    ids=["accelerate", "transformers", "lightning"],
)
def test_training_libraries(tmp_path, library, body, launcher):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    found = measure_ok(tmp_path, body, f"{launcher} train.py")
    assert_work(found, 2 * BATCH)
    assert all(row["value"] > 0 for row in rows(found, "phase_time"))
    assert kinds(found)["ordinary"] >= 11
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "out", "worker.log"}


@pytest.mark.slow
def test_commands_take_turns_and_a_different_first_loss_is_said(tmp_path):
    write(tmp_path, "model.head.bias.data[0] += int(sys.argv[1])\n" + LOOP)
    commands = {"a": "python train.py 0", "same": "python train.py 0", "b": "python train.py 1"}
    found = measure_ok(tmp_path, commands=commands, processes=2)
    order = [line.split()[1] for line in found["log"].splitlines() if "process" in line]
    assert list(dict.fromkeys(order[:3])) == ["a:", "same:", "b:"] and order[-1] == "a:"
    (same,), (other,) = (rows(found, "time_ratio", command=name) for name in ("same", "b"))
    assert same["runs"] == [1, 1] and same["low"] < same["value"] < same["high"]
    assert "first loss" not in str(same.get("warnings"))
    assert "differ by more than rounding" in str(other["warnings"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("print('bye'); raise ValueError('no data')", ["status 1", "bye", "ValueError: no data"]),
        ("print('done')", ["ended before its first update", "done"]),
        ("import time\ntime.sleep(60)", ["no step for 1 s", "train.py, line 2"]),
    ],
)
def test_a_script_that_never_steps_gets_the_end_of_its_output(tmp_path, text, said):
    (tmp_path / "train.py").write_text(text)
    found = measure(tmp_path, stall_s=1)
    assert found["status"] == "crashed" and all(words in found["reason"] for words in said)


@pytest.mark.slow
def test_a_script_that_ends_early_is_told_which_steps_would_fit(tmp_path):
    found = measure(tmp_path, "data = TensorDataset(*data[:120])" + LOOP)
    assert found["status"] == "crashed" and "ended after 15 optimizer steps" in found["reason"]
    assert "With `steps` at 6 or less" in found["reason"]
    (tmp_path / "again").mkdir()
    assert_work(
        measure_ok(tmp_path / "again", "data = TensorDataset(*data[:120])" + LOOP, steps=6), 8
    )
