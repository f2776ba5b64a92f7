"""Command lines for hardware that is not here, and real containers where there are some."""

import csv
import hashlib
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from studies import ANSWER, BASE_IMAGE, in_container, results, wait_for
from test_faults import start_until, start_waiting

from torchrig.core.errors import RigError
from torchrig.hardware import machine
from torchrig.study.publish.pack import _save_image
from torchrig.study.run import node
from torchrig.study.runtimes import engines
from torchrig.study.runtimes.commands import ContainerAccess, worker_command
from torchrig.study.runtimes.engines import Runtime
from torchrig.study.runtimes.variables import recorded_variables

needs_engine = [
    pytest.mark.container,
    pytest.mark.slow,
    pytest.mark.skipif(not BASE_IMAGE, reason="TORCHRIG_TEST_BASE_IMAGE is not set"),
]


@pytest.fixture
def gpus(monkeypatch):
    def install(count, visible=None):
        listed = [[str(i), f"GPU-{i}abcd", "NVIDIA H200", "580.1", "143771"] for i in range(count)]
        monkeypatch.setattr(machine, "query_gpus", lambda *_: listed)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return machine.selected_gpus()

    return install


@pytest.mark.parametrize(
    ("count", "visible", "chosen"),
    [
        (0, None, []),
        (1, None, [0]),
        (2, None, [0, 1]),
        (8, "5,2", [5, 2]),
        (8, "GPU-7ab", [7]),
        (2, "", []),
    ],
)
def test_a_container_gets_the_selected_gpus_in_their_order(gpus, count, visible, chosen):
    access, uuids = (
        ContainerAccess(gpus=gpus(count, visible)),
        ",".join(f"GPU-{i}abcd" for i in chosen),
    )
    docker, podman, apptainer = (
        worker_command(Runtime(name, "x.sif", "sha256:1"), access)
        for name in ("docker", "podman", "apptainer")
    )
    assert [word for word in podman if "nvidia" in word] == [
        f"--device=nvidia.com/gpu=GPU-{i}abcd" for i in chosen
    ]
    assert ("--gpus" in docker) == ("--nv" in apptainer) == bool(chosen)
    if chosen:
        assert next(csv.reader([docker[docker.index("--gpus") + 1]])) == [f"device={uuids}"]
    if chosen and visible:
        assert f"--env=CUDA_VISIBLE_DEVICES={uuids}" in podman
        assert f"APPTAINERENV_CUDA_VISIBLE_DEVICES={uuids}" in apptainer


def test_a_gpu_that_is_not_there_is_refused(gpus):
    with pytest.raises(RigError, match="names '3', but the GPUs here are 0, 1"):
        gpus(2, "3")


def test_a_container_runs_by_id_as_the_caller_and_has_a_network_only_for_nodes(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    podman = Runtime("podman", "name:tag", "sha256:1")
    command = worker_command(
        podman, ContainerAccess(read=[Path("/a, b")], run_args=["--memory", "1g"])
    )
    assert {"--network=none", "--userns=keep-id", f"--user=1234:{os.getgid()}"} <= set(command)
    assert '--mount=type=bind,"src=/a, b","dst=/a, b",readonly' in command
    assert command[command.index("--memory") :][:3] == ["--memory", "1g", "sha256:1"]
    assert "--network=host" in worker_command(podman, ContainerAccess(host_network=True))


@pytest.mark.parametrize(
    ("answering", "with_image", "count", "chosen"),
    [
        (["docker", "podman"], ["docker", "podman"], 0, "docker"),
        (["docker", "podman"], ["podman"], 0, "podman"),
        (["docker", "podman"], [], 1, "docker"),
        (["docker"], [], 0, "host"),
        ([], [], 8, "host"),
    ],
)
def test_auto_takes_an_engine_with_an_image_or_a_gpu(
    folder, gpus, monkeypatch, answering, with_image, count, chosen
):
    gpus(count)
    monkeypatch.setattr(
        engines, "_why_unusable", lambda engine: None if engine in answering else "down"
    )
    monkeypatch.setattr(
        engines, "image_id", lambda engine, _: "sha256:1" if engine in with_image else None
    )
    found = engines.choose(folder.study())
    assert (found.name, bool(found.note)) == (chosen, chosen == "host")


@pytest.mark.parametrize("engine", ["podman", "docker"])
class TestInContainer:
    pytestmark = needs_engine

    def test_a_job_is_cut_off_from_the_network_and_cannot_change_the_code(self, folder, engine):
        source = """
        import os, socket, torchrig
        def run(ctx):
            writable = [p for p in (".", torchrig.__path__[0], ctx.out) if os.access(p, os.W_OK)]
            names = [name for _, name in socket.if_nameindex() if name.startswith(("lo", "eth"))]
            found = {"interfaces": names, "writable": writable == [ctx.out], "user": os.getuid()}
            ctx.table("inside", [found])
        """
        folder.write("mine.py", source).write(
            "bad.py", "import os\ndef run(ctx):\n    os.kill(os.getppid(), 9)\n"
        )
        folder.config("experiments: {a: {uses: mine.py}, b: {uses: bad.py}}", in_container(engine))
        assert "The worker left no record" in folder.run("report", status=1)
        found = folder.record("a")
        assert found["tables"]["inside"] == [
            {"interfaces": ["lo"], "writable": True, "user": os.getuid()}
        ]
        assert found["environment"]["image_id"] == engines.image_id(
            engine, found["environment"]["image"]
        )

    def test_a_training_script_is_measured_and_saves_nothing(self, folder, engine):
        source = """
        import os, torch
        os.system("rm -r /disk/step-9000 && mkdir /disk/logs && cp /disk/rows.txt /disk/logs/")
        assert sorted(os.listdir("/disk")) == ["logs", "rows.txt"]
        assert os.environ["HF_TOKEN"] == "made" + "up1234"
        model = torch.nn.Linear(8, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(100):
            model(torch.ones(4, 8)).square().mean().backward()
            optimizer.step()
            torch.save(model.state_dict(), "last.pt")
        """
        script = "{processes: 1, commands: {now: HF_TOKEN=madeup1234 python train.py}}"
        config = f"peak_tflops: {{float32: 0.1}}\nexperiments: {{script: {script}}}"
        folder.write("../disk/step-9000/model.pt", "").write("../disk/rows.txt", "100")
        disk = folder.path.with_name("disk")
        volume = json.dumps({"run_args": [f"--volume={disk}:/disk"]})
        folder.write("train.py", source).config(config, in_container(engine))
        folder.run("report", "--config", f"container={volume}")
        found = folder.record("script")
        flops = [row["value"] for row in found["rows"] if row["metric"] == "flops_per_step"]
        assert flops == [2 * 2 * 4 * 8] and found["environment"]["runtime"] == engine
        assert not (folder.path / "last.pt").exists()
        assert {path.name for path in disk.iterdir()} == {"step-9000", "rows.txt"}
        assert list(found["reads"]) == [str(disk / "rows.txt")]
        assert "madeup1234" not in json.dumps(found)

    @pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGKILL])
    def test_a_stopped_run_leaves_no_container(self, folder, engine, sign):
        process = start_waiting(folder, base=in_container(engine))
        assert "torchrig-" in machine.ask(engine, "ps")
        os.killpg(process.pid, sign)
        wait_for(
            lambda: "torchrig-" not in machine.ask(engine, "ps") and not folder.processes(), 30
        )
        folder.write("waits.py", ANSWER).run("report")

    def test_a_run_killed_while_its_container_starts_leaves_none(self, folder, engine):
        process = start_until(folder, "torchrig.worker", base=in_container(engine))
        wait_for(lambda: "torchrig-" in machine.ask(engine, "ps"))
        os.killpg(process.pid, signal.SIGKILL)
        try:
            wait_for(lambda: "torchrig-" not in machine.ask(engine, "ps"), 60)
        finally:
            folder.write("go", "")

    def test_the_saved_image_is_the_one_that_the_results_name(self, tmp_path, engine):
        used = engines.image_id(engine, BASE_IMAGE)  # ours is gigabytes, and is saved the same way
        found = results([], environment={"runtime": engine, "image_id": used})
        _save_image(found, tmp_path / "study.zip", tmp_path)
        with tarfile.open(tmp_path / "study.image.tar") as saved:
            (image,) = json.load(saved.extractfile("manifest.json"))
            described = saved.extractfile(image["Config"]).read()
        assert f"sha256:{hashlib.sha256(described).hexdigest()}" == used


def test_a_file_that_a_variable_names_reaches_the_container_and_the_fingerprint(
    folder, gpus, tmp_path, monkeypatch
):
    gpus(2, "")
    (topology := tmp_path / "topology.xml").write_text("one")
    monkeypatch.setenv("NCCL_TOPO_FILE", str(topology))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    command = worker_command(Runtime("docker", "x", "sha256:1"), node.access(folder.study(), "job"))
    assert {f"--env=NCCL_TOPO_FILE={topology}", "--env=CUDA_VISIBLE_DEVICES="} <= set(command)
    assert f"--mount=type=bind,src={topology},dst={topology},readonly" in command
    assert not [word for word in command if "CUDA_HOME" in word]
    before = recorded_variables()["NCCL_TOPO_FILE"]
    topology.write_text("other")
    assert str(tmp_path) not in before and recorded_variables()["NCCL_TOPO_FILE"] != before


@pytest.mark.parametrize("visible", ["3,1", ""])
def test_the_selected_gpus_hold_on_a_host_that_was_reached_by_ssh(folder, monkeypatch, visible):
    study, started = folder.study(), []
    given = {"study": study, "job": study.jobs[0], "runtime": Runtime("host"), "variables": {}}
    start = node.WorkerLaunch(
        **given, out=folder.path / "results/a/attempts/1", visible_gpus=visible
    )
    (folder.path / "start.json").write_text(start.model_dump_json())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.chdir(folder.path)
    monkeypatch.setattr(os, "execvpe", lambda _, __, variables: started.append(variables))
    node.main("start.json", "1")
    assert started[0]["CUDA_VISIBLE_DEVICES"] == visible


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="needs a machine with no GPU")
def test_a_machine_with_a_gpu_does_not_quietly_measure_its_cpu(folder, tmp_path):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0, GPU-a, Tesla V100, 470.1, 1\n")
    tool.chmod(0o755)
    folder.write("mine.py", ANSWER).config("experiments: {a: {uses: mine.py}}", "runtime: host\n")
    said = folder.run("report", status=2, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert "driver 470.1 is too old" in said and not folder.attempts()


def test_the_users_network_and_shared_memory_replace_ours():
    access = ContainerAccess(run_args=["--ipc=host", "--network", "host"])
    command = worker_command(Runtime("podman", "x", "sha256:1"), access)
    assert [word for word in command if word.startswith(("--network", "--shm"))] == ["--network"]
