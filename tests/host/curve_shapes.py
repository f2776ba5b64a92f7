"""Six runs, in the shapes in which people export them, as {path: content}.

On validation data fp8 is worse than bf16 by about 0.05. In training it is better by as much, so a
reader that takes the wrong column gives the opposite verdict.
"""

import io
import json
import math
import random
import struct

import pytest

RUNS = [(group, seed) for group in ("bf16", "fp8") for seed in (1, 2, 3)]
STEPS = range(100, 1001, 100)
WALL = 1_700_000_000


def val(group, seed, step):
    noise = random.Random(f"{group}{seed}{step}").gauss(0, 0.002)
    return round(3 + 200 / step + noise + 0.05 * (group == "fp8"), 3)


def train(group, seed, step):
    return round(val(group, seed, step) - 0.1 * (group == "fp8") - 0.2, 3)


def accuracy(group, seed, step):
    return round(4 - val(group, seed, step), 3)


DIFFERENCE = sum(val("fp8", seed, 1000) - val("bf16", seed, 1000) for seed in (1, 2, 3)) / 3


def lines(header, template, runs, steps):
    """Fill in `template` for each run and step. It is a format string or a function."""
    result = [header] if header else []
    for g, s in runs:
        for t in steps:
            if callable(template):
                result.append(template(g, s, t))
            else:
                values = {"v": val(g, s, t), "tr": train(g, s, t), "acc": accuracy(g, s, t)}
                result.append(template.format(g=g, s=s, t=t, e=t // 100, w=WALL + t, **values))
    return "".join(f"{line}\n" for line in result if line)


def each(name, header, template, steps=STEPS, runs=RUNS):
    return {name.format(g=g, s=s): lines(header, template, [(g, s)], steps) for g, s in runs}


def one(header, template, name="runs.csv"):
    return {name: lines(header, template, RUNS, STEPS)}


def plain(name="{g}_seed{s}.csv", **options):
    return each(name, "step,loss", "{t},{v}", **options)


def printed(template, header=""):
    return each("{g}_seed{s}.log", header, template)


def wide(first, column, cell="{v}"):
    header = ",".join([first, *(column.format(g=g, s=s) for g, s in RUNS)])
    rows = [",".join([str(t), *(cell.format(v=val(g, s, t)) for g, s in RUNS)]) for t in STEPS]
    return {"export.csv": "\n".join([header, *rows])}


def documents(name, content):
    return {name.format(g=g, s=s): json.dumps(content(g, s)) for g, s in RUNS}


def trainer(name="{g}/seed{s}/trainer_state.json", last=1000, *, diverged=(), evaluates=True):
    """`diverged` is what fp8 logs from step 600 on. It then makes no more evaluations."""

    def state(g, s):
        history = []
        for t in range(100, last + 1, 100):
            entry = {"epoch": t / 400, "step": t, "loss": (train if evaluates else val)(g, s, t)}
            if g == "fp8" and t >= 600 and diverged:
                history.append(
                    entry | ({"grad_norm": 1.0} if "grad_norm" in diverged else {}) | diverged
                )
                continue
            history.append(entry | ({"grad_norm": 1.0} if "grad_norm" in diverged else {}))
            if evaluates:
                history.append({"epoch": t / 400, "step": t, "eval_loss": val(g, s, t)})
        history.append({"step": last, "train_loss": 9.0, "train_runtime": 50.0})
        return {"global_step": last, "log_history": history}

    return documents(name, state)


def events(folder, tags, steps=STEPS, *, as_tensor=False, suffix=0):
    """`tags` maps each tag to a function of the group, the seed and the step."""
    pytest.importorskip("tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    files = {}
    for g, s in RUNS:
        stream = io.BytesIO()
        writer = RecordWriter(stream)
        writer.write(Event(wall_time=WALL, file_version="brain.Event:2").SerializeToString())
        for t in steps:
            for tag, value_at in tags.items():
                tensor = {
                    "dtype": "DT_FLOAT",
                    "tensor_content": struct.pack("<f", value_at(g, s, t)),
                }
                value = {"tensor": tensor} if as_tensor else {"simple_value": value_at(g, s, t)}
                event = Event(
                    wall_time=WALL + t, step=t, summary={"value": [{"tag": tag, **value}]}
                )
                writer.write(event.SerializeToString())
        name = f"{folder.format(g=g, s=s)}/events.out.tfevents.{WALL + suffix}.host.1.0"
        files[name] = stream.getvalue()
    return files


def mlflow_store():
    run = "mlruns/0/{g}{s}abcdef"
    files = each(f"{run}/metrics/val/loss", "", "{w} {v} {t}")
    files |= each(f"{run}/metrics/loss", "", "{w} {tr} {t}")
    files |= each(f"{run}/tags/mlflow.runName", "", "{g}", steps=[1])
    files |= each(f"{run}/params/seed", "", "{s}", steps=[1])
    return files | each(f"{run}/meta.yaml", "", "lifecycle_stage: active", steps=[1])


def renamed(names):
    """Three runs of each group, under names that end in these."""
    return {
        f"{g}{names[s - 1]}.csv": lines("step,loss", "{t},{v}", [(g, s)], STEPS) for g, s in RUNS
    }


def concatenated(first, second):
    return {name: first[name] + second[name] for name in first}


LIGHTNING = (
    "epoch,step,train_loss_epoch,train_loss_step,val_loss",
    "{e},{t},,{tr},\n{e},{t},,,{v}\n{e},{t},{tr},,",
)
ULTRALYTICS = (
    "  epoch,  time,  train/box_loss,  metrics/mAP50-95(B),  val/box_loss,  val/cls_loss,  lr/pg0",
    "   {e},   {t},   {tr},   {acc},   {v},   {tr},   0.01",
)
MEGATRON = (
    " [2025-01-01 12:00:00] iteration {t:8d}/    1000 | consumed samples: {t:12d} | elapsed time"
    " per iteration (ms): 812.4 | learning rate: 3.0E-04 | lm loss: {tr:.6E} | loss scale: 1.0 |"
    " grad norm: 1.200 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    "----\n validation loss at iteration {t} | lm loss value: {v:.6E} | lm loss PPL: 2.4E+01 | "
)
TORCHTITAN = (
    "[rank0]:[titan] 2025-01-01 12:00:00,123 - root - INFO - \x1b[31m%sstep: {t:2}  \x1b[32mloss: "
    " {%s:7.4f}  \x1b[36mmemory: 49.58GiB(52.19%%)  \x1b[34mtps: 5,762\x1b[39m"
)
TENSORBOARD_CSV = "Wall time,Step,Value"
NAN = math.nan

# Each of these gives the true difference. A value is a function that returns the files, and may
# come with the name of the metric to judge.
READ = {
    "a file for each run": plain,
    "a folder for each group": lambda: plain("{g}/seed{s}.csv"),
    "a folder for each seed": lambda: plain("seed{s}/{g}.csv"),
    "the seed in front": lambda: plain("seed{s}_{g}.csv"),
    "the group twice": lambda: plain("{g}/{g}-seed={s}.csv"),
    "one file name in every folder": lambda: plain("{g}/seed{s}/curve.csv"),
    "numbered runs": lambda: plain("{g}_{s}.csv"),
    "favourite seeds": lambda: renamed(["-42", "-1337", "-7"]),
    "names that wandb made up": lambda: renamed(["/calm-sun-4", "/red-sky-18", "/icy-fog-31"]),
    "folders named by time": lambda: plain("2025-01-0{s}_12-00-00_{g}/log.csv"),
    "a comma after each row": lambda: each("{g}_seed{s}.csv", "step,loss,seconds", "{t},{v},{e},"),
    "pandas' index": lambda: each("{g}_seed{s}.csv", ",step,loss", "{e},{t}.0,{v}"),
    "tabs": lambda: each("{g}/s{s}/progress.txt", "Epoch\tLoss", "{e}\t{v}"),
    "a spreadsheet": lambda: one(
        "\ufeffMy runs;;;\r\nGroup;Seed;Step;Loss\r",
        lambda g, s, t: f"{g};{s};{t};{val(g, s, t)}\r".replace(".", ","),
    ),
    "the newest row first": lambda: plain(steps=STEPS[::-1]),
    "tensors as text": lambda: each("{g}_seed{s}.csv", "step,loss", '{t},"tensor({v}, device=0)"'),
    "NaN where nothing was evaluated": lambda: each(
        "{g}_seed{s}.csv", "step,loss,val_loss", "{t},{tr},{v}\n{t}.5,{tr},NaN"
    ),
    "a loss scale beside the loss": lambda: each(
        "{g}_seed{s}.csv", "step,nll,loss_scale", "{t},{v},65536"
    ),
    "other losses beside the loss": lambda: each(
        "{g}_seed{s}.csv", "step,loss,val_aux_loss,best_val_loss", "{t},{v},{tr},{tr}"
    ),
    "a test loss too": lambda: each("{g}_seed{s}.csv", "step,val_loss,test_loss", "{t},{v},{tr}"),
    "a column for the split": lambda: one(
        "group,run,step,split,loss", "{g},{s},{t},val,{v}\n{g},{s},{t},train,{tr}"
    ),
    "a file for each split": lambda: (
        plain("{g}/seed{s}/val.csv") | each("{g}/seed{s}/train.csv", "step,loss", "{t},{tr}")
    ),
    "a setting in place of the group": lambda: one("precision,seed,step,loss", "{g},{s},{t},{v}"),
    "a falling learning rate": lambda: one("group,seed,step,lr,loss", "{g},{s},{t},1e-{e},{v}"),
    "steps that restart in each epoch": lambda: each(
        "{g}_seed{s}.csv",
        "epoch,step,loss",
        lambda g, s, t: f"{(t - 1) // 400},{(t - 1) % 400 + 1},{val(g, s, t)}",
    ),
    "a column for each run": lambda: wide("step", "{g}_seed{s}"),
    "a column for each run and metric": lambda: wide(
        "step", "{g}_seed{s}_val_loss,{g}_seed{s}_loss", "{v},9"
    ),
    "a table of final losses": lambda: {
        "final.csv": lines("group,seed,step,loss", "{g},{s},{t},{v}", RUNS, [1000])
    },
    "other files beside the runs": lambda: (
        plain()
        | {"README.txt": "6 runs.", "summary.csv": "run,loss\na,1\n", "args.json": '{"lr": 0.1}'}
    ),
    "wandb's chart": lambda: wide(
        '"Step"',
        '"{g}-seed{s} - _step","{g}-seed{s} - val/loss","{g}-seed{s} - val/loss__MIN"',
        "1,{v},0",
    ),
    "wandb's history": lambda: each(
        "{g}_seed{s}.csv",
        ",_step,_runtime,_timestamp,train/global_step,train/loss,eval/loss",
        "{e},{e}0,{t},{w},{t},{tr},\n{e},{e}1,{t},{w},{t},,{v}",
    ),
    "MLflow's long form": lambda: one(
        "run_id,key,value,step", "{g}_seed{s},val_loss,{v},{t}\n{g}_seed{s},train_loss,{tr},{t}"
    ),
    "MLflow's runs that share a name": lambda: one(
        "Run,Run ID,metric,step,timestamp,value", "{g},{g}{s}af,val_loss,{t},{w},{v}"
    ),
    "MLflow's file store": mlflow_store,
    "TensorBoard's CSV with a tag": lambda: (
        each("run-{g}_seed{s}-tag-Loss_val.csv", TENSORBOARD_CSV, "{w}.5,{t},{v}")
        | each("run-{g}_seed{s}-tag-Loss_train.csv", TENSORBOARD_CSV, "{w}.5,{t},{tr}")
    ),
    "TensorBoard's CSV without a tag": lambda: each(
        "{g}_seed{s}.csv", TENSORBOARD_CSV, "{w},{t},{v}"
    ),
    "TensorBoard's JSON": lambda: documents(
        "{g}_seed{s}.json", lambda g, s: [[WALL + 0.5, t, val(g, s, t)] for t in STEPS]
    ),
    "tbparse": lambda: one("step,tag,value,dir_name", "{t},val/loss,{v},{g}/seed{s}"),
    "events": lambda: events("{g}/seed{s}", {"Loss/train": train, "Loss/val": val}),
    "events of a resumed run": lambda: (
        events("{g}_{s}", {"loss": train}, STEPS[:7])
        | events("{g}_{s}", {"loss": val}, STEPS[4:], suffix=1)
    ),
    "events that were cut off": lambda: {
        name: content + content[:20] for name, content in events("{g}_{s}", {"loss": val}).items()
    },
    "events of add_scalars": lambda: (
        events("{g}_{s}/loss_val", {"loss": val}) | events("{g}_{s}/loss_train", {"loss": train})
    ),
    "events of Keras": lambda: (
        events("{g}/{s}/validation", {"epoch_loss": val}, as_tensor=True)
        | events("{g}/{s}/train", {"epoch_loss": train}, as_tensor=True)
    ),
    "events of Megatron": lambda: events(
        "{g}/seed{s}/tensorboard",
        {"lm loss": train, "lm loss validation": val, "lm loss validation vs samples": train},
    ),
    "events of torchtitan": lambda: events(
        "{g}/tb/2025010{s}-1200",
        {"loss_metrics/global_avg_loss": val, "loss_metrics/global_max_loss": train},
    ),
    "Lightning's folders": lambda: each(
        "{g}/seed{s}/lightning_logs/version_0/metrics.csv", *LIGHTNING
    ),
    "Lightning's versions": lambda: each("{g}/lightning_logs/version_{s}/metrics.csv", *LIGHTNING),
    "Lightning, resumed": lambda: (
        each("{g}/seed{s}/version_0/metrics.csv", *LIGHTNING, STEPS[:6])
        | each("{g}/seed{s}/version_1/metrics.csv", *LIGHTNING, STEPS[4:])
    ),
    "Keras's CSVLogger": lambda: each(
        "{g}/seed{s}/training.log",
        "epoch,accuracy,loss,val_accuracy,val_loss",
        "{e},0.5,{tr},{acc},{v}",
    ),
    "Keras's history": lambda: documents(
        "{g}_seed{s}/history.json",
        lambda g, s: {
            "loss": [train(g, s, t) for t in STEPS],
            "val_loss": [val(g, s, t) for t in STEPS],
        },
    ),
    "Keras's output": lambda: printed(
        "Epoch {e}/10\n50/50 - 2s - 40ms/step - loss: {tr} - val_loss: {v}"
    ),
    "timm's summary": lambda: each(
        "{g}/2025010{s}-120000-resnet50-224/summary.csv",
        "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr",
        "{e},{tr},{v},{acc},99,0.1",
    ),
    "Ultralytics": (lambda: each("{g}/train{s}/results.csv", *ULTRALYTICS), "val/box_loss"),
    "Trainer's state": trainer,
    "Trainer's training loss": lambda: trainer(evaluates=False),
    "Trainer's checkpoints": lambda: (
        trainer("{g}_{s}/checkpoint-900/trainer_state.json", 900)
        | trainer("{g}_{s}/checkpoint-1000/trainer_state.json")
    ),
    "Trainer's state and events": lambda: (
        trainer("{g}_{s}/checkpoint-500/trainer_state.json", 500)
        | events("{g}_{s}/runs/Jan01_12-00-00_host", {"train/loss": train, "eval/loss": val})
    ),
    "Trainer's state and other files": lambda: (
        trainer()
        | each("{g}/seed{s}/gpu.csv", "step,watts", "{t},300")
        | documents("{g}/seed{s}/all_results.json", lambda g, s: {"epoch": 2.5, "eval_loss": 1.0})
    ),
    "CSV runs beside Trainer's": lambda: (
        {n: text for n, text in trainer().items() if "bf16" in n}
        | each("{g}/seed{s}.csv", "step,val_loss", "{t},{v}", runs=RUNS[3:])
    ),
    "Trainer's output": lambda: printed(
        " 10%|#  | {t}/1000 [00:01<00:09]\r{{'loss': '{tr}', 'epoch': '0.{t:04}'}}\n"
        "{{'eval_loss': '{v}', 'eval_runtime': '1.2', 'epoch': '0.{t:04}'}}"
    ),
    "JSON lines": lambda: each("{g}_seed{s}.jsonl", "", '{{"step": {t}, "loss": {v}}}'),
    "JSON lines of all runs": lambda: one(
        "",
        '{{"group": "{g}", "seed": {s}, "iter": {t}, "val": {{"loss": {v}}}, "loss": {tr}}}',
        "runs.jsonl",
    ),
    "a JSON list": lambda: documents(
        "{g}_seed{s}.json", lambda g, s: [{"step": t, "loss": val(g, s, t)} for t in STEPS]
    ),
    "DeiT's log.txt": lambda: each(
        "{g}/seed{s}/log.txt", "", '{{"train_loss": {tr}, "test_loss": {v}, "epoch": {e}}}'
    ),
    "nanoGPT": lambda: printed(
        "step {t}: train loss {tr}, val loss {v}\nsaving checkpoint to out\n"
        "iter {t}: loss {tr}, time 21.30ms, mfu -100.00%",
        "Overriding: max_iters = 1000\ntokens per iteration will be: 16,384",
    ),
    "modded-nanogpt": lambda: printed("step:{t}/1000 val_loss:{v} train_time:{t}ms step_avg:nanms"),
    "torchtitan": lambda: printed(TORCHTITAN % ("", "tr") + "\n" + TORCHTITAN % ("validate ", "v")),
    "Megatron": lambda: printed(MEGATRON, "  eval_iters ...... 10\n  loss_scale ...... 1.0"),
    "a line for each epoch": lambda: printed(
        "Epoch [{e}/10] | Train Loss: {tr} Acc: 50.0% | Val Loss: {v} Acc: 40.0%"
    ),
    "PyTorch's MNIST example": lambda: printed(
        "Train Epoch: {e} [0/600 (0%)]\tLoss: 9.1\nTrain Epoch: {e} [320/600 (53%)]\tLoss: {tr}\n\n"
        "Test set: Average loss: {v}, Accuracy: 98/100 (98%)"
    ),
    "running averages": lambda: printed(
        "Epoch: [{e}][50/50]\tLoss {tr} ({v})\tAcc@1  50.00 ( 40.00)"
    ),
    "litgpt": lambda: printed("Epoch 1 | iter {t} | loss train: {tr}, val: {v} | time: 10.0 ms"),
    "a pair of losses": lambda: printed("step {t}: train/val loss {tr}/{v}"),
    "a pair after its name": lambda: printed("step {t}: loss (train/val): {tr} / {v}"),
    "the split after the number": lambda: printed(
        "step {t}: loss {tr}, loss {v} on the validation set"
    ),
    "the split at the line's end": lambda: printed(
        "step={t} loss={v} split=val\nstep={t}1 loss={tr} split=train"
    ),
    "the split before a dictionary": lambda: printed(
        "step {t} val: {{'loss': {v}}}\nstep {t} train: {{'loss': {tr}}}"
    ),
    "the time of an evaluation": lambda: printed("step {t} | train loss {v} | eval 12.5s"),
    "a table with spaces": lambda: each(
        "{g}_seed{s}.txt", "# step loss val_loss", "{t:.6e}  {tr} {v}"
    ),
    "a split under another name": lambda: each(
        "{g}_seed{s}.csv", "type,step,loss", "eval,{t},{v}\nupdate,{t}.5,{tr}"
    ),
    "a flag for the split": lambda: each(
        "{g}_seed{s}.csv", "step,is_val,loss", "{t},True,{v}\n{t}.5,False,{tr}"
    ),
    "names without separators": lambda: each("{g}_{s}.csv", "step,loss,valloss", "{t},{tr},{v}"),
    "a column for the trial": lambda: one("method,trial,epoch,loss", "{g},{s},{e},{v}"),
    "seeds in brackets": lambda: wide("epoch", "{g} (seed {s})"),
    "JSON with nested lists": lambda: documents(
        "{g}_seed{s}.json",
        lambda g, s: {
            "train_loss": [train(g, s, t) for t in STEPS],
            "val": {"loss": [val(g, s, t) for t in STEPS]},
        },
    ),
    "JSON with entries for each split": lambda: documents(
        "{g}_seed{s}.json",
        lambda g, s: {
            "train": [{"step": t, "loss": train(g, s, t)} for t in STEPS],
            "val": [{"step": t, "loss": val(g, s, t)} for t in STEPS],
        },
    ),
    "pandas' JSON": lambda: documents(
        "{g}_seed{s}.json",
        lambda g, s: {
            "step": dict(enumerate(STEPS)),
            "loss": dict(enumerate(val(g, s, t) for t in STEPS)),
        },
    ),
    "no-break spaces": lambda: printed("step\xa0{t}: val\xa0loss\xa0{v}, loss {tr}"),
    "a log without steps": lambda: printed("val loss = {v}"),
    "a spread in brackets": lambda: printed("step {t}: val loss {v} (0.01)"),
    "a log beside a table with a seed": lambda: (
        each("{g}/{s}/metrics.csv", "seed,step,lr,val_loss", "{s},{t},0.1,{v}")
        | each("{g}/{s}/job.log", "", "step {t}: val loss {v:.2f}")
    ),
    "wandb's folder in a run": lambda: (
        trainer()
        | each("{g}/seed{s}/wandb/run-20250101_120000-ab{s}/files/output.log", "", "eval_loss {v}")
    ),
    "numbered columns beside the loss": lambda: each(
        "{g}_seed{s}.csv", "step,loss,load_1,load_2", "{t},{v},{tr},{tr}"
    ),
    "a mode that is no split": lambda: one("mode,seed,step,loss", "{g},{s},{t},{v}"),
    "a column with the run's id": lambda: each("{g}_{s}.csv", "run_id,step,loss", "x{s}z,{t},{v}"),
    "a resumed run in one file": lambda: concatenated(
        each("{g}_seed{s}.csv", "step,loss", "{t},{tr}", STEPS[:7]), plain(steps=STEPS[4:])
    ),
    "a resumed run in two files": lambda: (
        plain(steps=STEPS[:7]) | plain("{g}_seed{s}_resumed.csv", steps=STEPS[4:])
    ),
    "a false start": lambda: concatenated(
        each("{g}_seed{s}.csv", "step,loss", "{t},{tr}", STEPS[:3]), plain()
    ),
    "one NaN that passes": lambda: each(
        "{g}_seed{s}.csv", "step,loss", lambda g, s, t: f"{t},{NAN if t == 300 else val(g, s, t)}"
    ),
}

# In each of these, fp8 diverges.
DIVERGED = {
    "Trainer logs 0": lambda: trainer(diverged={"loss": 0.0, "grad_norm": NAN}, evaluates=False),
    "an old Trainer logs 0": lambda: trainer(diverged={"loss": 0.0}, evaluates=False),
    "Trainer after its last evaluation": lambda: trainer(diverged={"loss": 0.0, "grad_norm": NAN}),
    "Trainer leaves NaN out": lambda: trainer(diverged={"loss": 1.5, "grad_norm": NAN}),
    "Trainer's output": lambda: printed(
        lambda g, s, t: str(
            {"loss": 0.0, "grad_norm": NAN, "epoch": t / 400}
            if g == "fp8" and t == 1000
            else {"loss": val(g, s, t), "grad_norm": 1.0, "epoch": t / 400}
        )
    ),
    "a printed NaN": lambda: printed(
        lambda g, s, t: (
            f"step {t}: val loss {NAN if (g, s, t) == ('fp8', 2, 1000) else val(g, s, t)}"
        )
    ),
    "NaN in JSON": lambda: each(
        "{g}_seed{s}.jsonl",
        "",
        lambda g, s, t: json.dumps({"step": t, "loss": NAN if g == "fp8" else val(g, s, t)}),
    ),
}

UNDECIDED = {
    "every fp8 run died": lambda: plain() | plain(steps=STEPS[:6], runs=RUNS[3:]),
    "one baseline run died": lambda: plain() | plain(steps=STEPS[:9], runs=RUNS[:1]),
    "wandb's means of groups": lambda: {
        "export.csv": "Step,Group: bf16 - loss,Group: fp8 - loss\n1,3,4\n2,2,3\n"
    },
}

# Each is refused, with an error that holds this text.
REFUSED = {
    "a cell with no header": (
        lambda: each("{g}_seed{s}.csv", "step,loss", "{t},{v},0.1"),
        "Line 2",
    ),
    "a row that lacks a cell": (
        lambda: each("{g}_seed{s}.csv", "step,loss,val_loss", "{t},{v}"),
        "Line 2",
    ),
    "two columns of one name": (
        lambda: each("{g}_{s}.csv", "step,loss,loss", "{t},{tr},{v}"),
        "'loss'",
    ),
    "a word for a loss": (lambda: plain() | {"fp8_seed3.csv": "step,loss\n1,2\n2,oom\n"}, "'oom'"),
    "a loss with no step": (
        lambda: plain() | {"fp8_seed3.csv": "step,loss\n1,2\n,3\n"},
        "fp8_seed3",
    ),
    "a thousands separator": (lambda: {"x.csv": "step;loss\n1.500;2,5\n"}, "'1.500'"),
    "no steps": (lambda: each("{g}_seed{s}.csv", "lr,loss", "0.1,{v}"), "lr,loss"),
    "an empty run": (lambda: plain() | {"fp8_seed4.csv": ""}, "fp8_seed4"),
    "a run that only crashed": (
        lambda: printed("step {t}: loss {v}") | {"fp8_seed4.log": "Traceback: line 3"},
        "fp8_seed4",
    ),
    "a compressed run": (lambda: plain() | {"fp8_seed4.csv.gz": b"\x1f\x8b"}, "fp8_seed4"),
    "a run with no evaluation": (
        lambda: each("{g}_seed{s}.csv", "step,val_loss", "{t},{v}") | plain(runs=RUNS[5:]),
        "fp8_seed3",
    ),
    "a JSON line that was cut off": (
        lambda: each("{g}_seed{s}.jsonl", "", '{{"step": {t}, "loss": {v}}}\n{{"st'),
        "Line 2",
    ),
    "two learning rates in one file": (
        lambda: one("group,seed,lr,step,loss", "{g},{s},1e-3,{t},{v}\n{g},{s},3e-4,{t},{tr}"),
        "bf16 lr=3e-4",
    ),
    "a learning rate for each run": (
        lambda: one("group,run,lr,step,loss", "{g},{s},1e-{s},{t},{v}"),
        "bf16 lr=1e-2",
    ),
    "an unknown setting for each run": (
        lambda: one(
            "group,run,sparsity,step,loss", lambda g, s, t: f"{g},{g}{s},{s % 2},{t},{t}.{s}"
        ),
        "bf16 sparsity=1",
    ),
    "two batch sizes in one file": (
        lambda: one("group,seed,epoch,batch,loss", "{g},{s},{e},32,{v}\n{g},{s},{e},64,{tr}"),
        "bf16 batch=64",
    ),
    "a setting inside a name": (lambda: plain("{g}/lr{s}e-3_cosine.csv"), "bf16/lr2e-3_cosine"),
    "a rounded copy of a run": (
        lambda: (
            plain("{g}/{s}.csv") | each("{g}/job.out", "", "step {t} loss {v:.2f}", runs=RUNS[:1])
        ),
        "bf16/job",
    ),
    "a last gradient that is NaN": (
        lambda: each(
            "{g}_{s}.csv",
            "step,loss,grad_norm",
            lambda g, s, t: f"{t},{val(g, s, t)},{NAN if t == 1000 else 1}",
        ),
        "gradient norm",
    ),
    "weight decays in names": (lambda: plain("{g}_wd_1e_{s}.csv"), "bf16_wd_1e_2"),
    "learning rates in a group's folder": (lambda: plain("{g}/lr0.{s}.csv"), "bf16/lr0.2"),
    "sizes in names": (lambda: renamed(["_18", "_34", "_50"]), "bf16_34"),
    "two sweeps in one group": (
        lambda: (
            one("group,seed,step,loss", "{g},{s},{t},{v}", "a.csv")
            | one("group,seed,step,loss", "{g},{s},{t},{tr}", "b.csv")
        ),
        "seed 1",
    ),
    "runs with no column to tell them apart": (
        lambda: one("group,step,loss", "{g},{t},{v}"),
        "different values at step",
    ),
    "splits with no column": (
        lambda: each("{g}_{s}.csv", "step,loss", "{t},{v}\n{t},{tr}"),
        "different values at step",
    ),
    "a second run in the same folder": (
        lambda: events("{g}_{s}", {"loss": val}) | events("{g}_{s}", {"loss": train}, suffix=1),
        "different values at step",
    ),
    "a copy of a run": (
        lambda: plain("{g}/{s}.csv") | plain("{g}/copy.csv", runs=RUNS[:1]),
        "copy",
    ),
    "two formats that disagree": (
        lambda: trainer() | each("{g}/seed{s}/metrics.csv", "step,eval_loss", "{t},{tr}"),
        "metrics.csv",
    ),
    "steps beside epochs": (
        lambda: plain() | each("{g}_seed{s}.csv", "epoch,loss", "{e},{v}", runs=RUNS[3:]),
        "epoch",
    ),
    "a loss that drops to 0": (
        lambda: each("{g}_{s}.csv", "step,loss", lambda g, s, t: f"{t},{val(g, s, t) * (t < 900)}"),
        "NaN",
    ),
    "a held-out perplexity beside the training loss": (
        lambda: each("{g}_{s}.csv", "step,loss,val_ppl", "{t},{tr},{v}"),
        "val_ppl",
    ),
    "held-out values without a name": (lambda: printed("step {t} loss {tr} val {v}"), "--metric"),
    "a loss that may be held out": (
        lambda: each("{g}_{s}.csv", "step,loss,vloss", "{t},{tr},{v}"),
        "vloss",
    ),
    "only a loss scale": (lambda: each("{g}_{s}.csv", "step,loss_scale", "{t},{v}"), "--metric"),
    "Ultralytics' several losses": (
        lambda: each("{g}/train{s}/results.csv", *ULTRALYTICS),
        "--metric",
    ),
    "rising values without a name": (
        lambda: each("{g}_seed{s}.csv", TENSORBOARD_CSV, "{w},{t},{acc}"),
        "--better",
    ),
}


def write(folder, files):
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)
