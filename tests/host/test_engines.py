"""What a run asks of drivers and engines that are not here, each stood in for by a script."""

import json
import os
import platform
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from studies import ANSWER, results, torchrig

from torchrig.core import locations
from torchrig.core.errors import RigError
from torchrig.hardware import machine
from torchrig.study import steps
from torchrig.study.config.schema import Container
from torchrig.study.plan.fingerprint import Fingerprints
from torchrig.study.publish.pack import _save_image
from torchrig.study.publish.scrub import Scrubber
from torchrig.study.run import attempt
from torchrig.study.runtimes import cuda, engines, variables
from torchrig.study.runtimes.commands import ContainerAccess, worker_command
from torchrig.study.runtimes.engines import Runtime
from torchrig.study.self_test import FILE, SelfTest

DOCKER = Runtime("docker", "name:tag", "sha256:1")


@pytest.fixture
def tool(tmp_path, monkeypatch):
    """Puts a script on the PATH. Gives the file in which it notes its arguments."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(name, script=""):
        (folder / name).write_text(f'#!/bin/sh\necho "$@" >>"$0.calls"\n{script}\n')
        (folder / name).chmod(0o755)
        return folder / f"{name}.calls"

    return install


def gpu(tool, capability, driver):
    script = f"echo GPU-a, {capability};; *) echo 0, GPU-a, Some GPU, {driver}, 16384;; esac"
    tool("nvidia-smi", f'case "$1" in *compute_cap*) {script}')


@pytest.mark.parametrize(
    ("capability", "driver", "version"),
    [
        (9.0, "580.65.06", "13.0"),
        (7.5, "590.1", "13.0"),
        (12.0, "580.1", "13.0"),
        (7.0, "580.1", "12.6"),
        (8.0, "535.183.01", "12.6"),
        (12.0, "570.1", None),
        (8.0, "470.1", None),
        (3.7, "580.1", None),
    ],
)
def test_the_image_has_a_cuda_that_suits_the_gpu_and_its_driver(tool, capability, driver, version):
    usual = engines.image_name(Container(cuda="13.0"))
    gpu(tool, capability, driver)
    if version is None:
        with pytest.raises(RigError, match=r"cannot use these GPUs: CUDA 13.0 .*; CUDA 12.6 "):
            cuda.require_one(Container())
        return
    cuda.require_one(Container())
    command = " ".join(engines.build_command("docker", Container()))
    is_older = version == "12.6"
    assert ("PINS=requirements-cu126.txt" in command) == ("cuda:12.6.3-base" in command) == is_older
    assert (engines.image_name(Container()) != usual) == is_older


def test_both_sets_of_pins_have_the_same_versions():
    usual, older = (
        (locations.DOCKER / build.pins).read_text().replace("+cu126", "").splitlines()
        for build in cuda.BUILDS.values()
    )
    assert [line for line in usual if line[0] != "#" and ";" not in line] == older[2:]


def test_a_submitting_hosts_gpu_does_not_change_a_scheduled_jobs_fingerprint(folder, tool):
    study = folder.config("experiments: {precision: {}}", "runtime: podman\n").study()
    before = Fingerprints(study, None).inputs(study.jobs[0])
    gpu(tool, 7.0, "535.1")
    assert Fingerprints(study, None).inputs(study.jobs[0]) == before


def test_doctor_refuses_a_gpu_that_no_build_suits_before_any_image_is_built(folder, tool):
    gpu(tool, 3.7, "470.1")
    tool("docker", '[ "$1" = images ]')
    folder.config("experiments: {precision: {}}", "runtime: docker\n")
    assert "no kernels for compute capability 3.7" in torchrig("doctor", status=2, cwd=folder.path)


def test_a_job_that_finds_no_gpu_where_there_is_one_does_not_measure_the_cpu(folder, tool):
    gpu(tool, 9.0, "580.1")
    folder.write("mine.py", ANSWER).config("experiments: {a: {uses: mine.py}}", "runtime: host\n")
    found = attempt.run_job(study := folder.study(), study.jobs[0], scheduled=True)
    assert found["status"] == "crashed" and "has the GPU Some GPU, but torch" in found["reason"]


@pytest.mark.parametrize("secret", [[], ["--secret", "id=ca,src=ca.pem"]])
def test_a_build_needs_buildkit_only_for_a_secret_and_makes_no_attestation(folder, tool, secret):
    script = (
        '[ "$1" != build ] || { echo "attest=$BUILDX_NO_DEFAULT_ATTESTATIONS"; cat; } >>"$0.calls"'
    )
    calls = tool("docker", script)
    config = f"runtime: docker\ncontainer: {{build_args: {json.dumps(secret)}}}\n"
    engines.build(folder.config("experiments: {precision: {}}", config).study())
    said = calls.read_text()
    assert "RUN --mount" not in (locations.DOCKER / "Dockerfile").read_text()
    assert ("--file -" in said) == bool(secret) and "attest=1" in said
    assert said.count("RUN --mount=type=secret,id=ca") == said.count("if [ -s /run/secrets/ca ]")


@pytest.mark.parametrize(
    ("tag_now", "saved_as"), [("sha256:1", "ours:a"), ("sha256:2", "sha256:1")]
)
def test_an_image_is_saved_under_its_name_while_that_is_its_own(tool, tmp_path, tag_now, saved_as):
    calls = tool("docker", f'if [ "$1" = save ]; then touch "$3"; else echo {tag_now}; fi')
    used = {"runtime": "docker", "image": "ours:a", "image_id": "sha256:1"}
    said = _save_image(results([], environment=used), tmp_path / "study.zip", tmp_path)
    assert calls.read_text().split()[-1] == saved_as
    assert ("docker tag sha256:1 ours:a" in said) == (saved_as != "ours:a")


def test_a_docker_that_is_podman_gets_podmans_flags(tool, monkeypatch):
    gpu(tool, 9.0, "580.1")
    tool("docker", "echo podman version 4.9.4")
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    command = worker_command(DOCKER, ContainerAccess(gpus=machine.selected_gpus()))
    assert command[0] == "docker" and "--gpus" not in command
    assert {"--device=nvidia.com/gpu=GPU-a", "--userns=keep-id"} <= set(command)


def test_wsl2_is_asked_for_all_gpus_and_the_variable_selects(tool, monkeypatch):
    gpu(tool, 8.9, "581.1")
    tool("docker", "echo Docker version 29.0.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2")
    command = worker_command(DOCKER, ContainerAccess(gpus=machine.selected_gpus()))
    assert command[command.index("--gpus") + 1] == "all"
    assert "--env=CUDA_VISIBLE_DEVICES=GPU-a" in command


def test_a_job_on_several_hosts_gets_infiniband(tool, tmp_path, monkeypatch):
    tool("docker")
    monkeypatch.setattr(machine, "INFINIBAND", tmp_path)
    for name in ("uverbs0", "rdma_cm", "issm0"):
        (tmp_path / name).touch()
    wanted = {f"--device={tmp_path}/{name}" for name in ("uverbs0", "rdma_cm")}
    local = worker_command(DOCKER, ContainerAccess())
    added = set(worker_command(DOCKER, ContainerAccess(host_network=True))) - set(local)
    assert added == wanted | {"--ulimit=memlock=-1:-1", "--network=host"}


@pytest.mark.parametrize("has_namespaces", [True, False])
def test_singularity_stands_in_for_apptainer(folder, tool, monkeypatch, capsys, has_namespaces):
    calls = tool("singularity", "" if has_namespaces else "exit 255")
    monkeypatch.setenv("PATH", str(calls.parent))
    config = "runtime: apptainer\ncontainer: {image: ours.sif}\n"
    study = folder.write("ours.sif", "").config("experiments: {precision: {}}", config).study()
    access = ContainerAccess(variables={"NCCL_DEBUG": "WARN"}, home=Path("/work/home"))
    command = worker_command(engines.choose(study), access)
    expected = {"singularity", "SINGULARITYENV_NCCL_DEBUG=WARN", "--home=/work/home:/torchrig-home"}
    assert expected <= set(command)
    assert ("--net" in command) == has_namespaces == (not capsys.readouterr().out)


@pytest.mark.slow
def test_the_self_test_writes_one_file_with_no_home_path_whatever_happens(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.path.parent))
    test = SelfTest(folder.config("experiments: {training: {}}").path, ["precision"])
    assert "passed on the CPU. No GPU was tested" in "".join(test.lines()) and test.passed
    written = (folder.path / FILE).read_text()
    assert "precision: ok" in written and "PyTorch: " in written
    assert str(folder.path.parent) not in written and not folder.results.exists()
    folder.config("experiments: {training: {}}", "runtime: host\ndevice: tpu\n")
    torchrig("doctor", "--self-test", status=1, cwd=folder.path, torch=True)
    assert "Refused: Config: device: 'tpu'" in (folder.path / FILE).read_text()


def test_doctor_names_a_cache_folder_that_cannot_be_written(folder, tool, monkeypatch):
    tool("docker", '[ "$1" = images ]')
    monkeypatch.setenv("XDG_CACHE_HOME", "/proc/read-only")
    folder.config("experiments: {precision: {}}", "runtime: docker\n")
    assert "Set XDG_CACHE_HOME" in torchrig("doctor", cwd=folder.path)


@pytest.mark.parametrize(("rename", "status"), [("", 0), (" as rig_*", 2)])
def test_a_snakemake_module_works_unless_it_is_renamed(folder, rename, status):
    snakefile = f"""
    from torchrig.core.locations import WORKFLOW
    module rig:
        snakefile: str(WORKFLOW / "torchrig.smk")
    use rule * from rig{rename}
    """
    folder.write("Snakefile", snakefile).config("experiments: {precision: {}}")
    said = folder.run("fetch_models", status=status)
    assert ("cannot be a Snakemake module" if status else "no hub models") in said


def test_a_broken_driver_is_refused_and_not_taken_for_no_gpu(tool, folder):
    tool("nvidia-smi", "echo Failed to initialize NVML: Driver/library version mismatch; exit 18")
    study = folder.config("experiments: {precision: {}}", "runtime: host\n").study()
    with pytest.raises(RigError, match="version mismatch"):
        attempt.require_runnable(study, study.jobs, Runtime("host"))
    tool("nvidia-smi", "echo No devices were found; exit 6")
    assert machine.driver_fault() is None


def test_cuda_orders_the_gpus_in_a_container_unless_the_user_did(tool):
    gpu(tool, 8.0, "580.1")
    command = worker_command(DOCKER, ContainerAccess(gpus=machine.selected_gpus()))
    assert '"device=GPU-a"' in command and "CUDA_VISIBLE_DEVICES" not in str(command)


def test_flags_that_hold_a_path_reach_the_job_and_the_record_hides_it(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", flags := "--xla_cpu_enable_fast_math=true --xla_dump_to=/a/b")
    assert variables.tuning_variables()["XLA_FLAGS"] == flags
    assert variables.named_files({"XLA_FLAGS": flags}) == []
    assert variables.recorded_variables()["XLA_FLAGS"].startswith("hidden")


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ("failed to discover GPU vendor from CDI: no known GPU vendor found", "runtime configure"),
        ("could not select device driver with capabilities: [[gpu]]", "Container Toolkit"),
        ("setting up CDI devices: unresolvable CDI devices nvidia.com/gpu=GPU-a", "cdi generate"),
        ("nvidia-container-cli: initialization error: nvml error", "cannot reach the driver"),
        ("pull access denied", None),
    ],
)
def test_an_engine_that_cannot_pass_a_gpu_in_is_refused_before_the_build(
    folder, tool, refusal, said
):
    gpu(tool, 9.0, "580.1")
    script = f'case "$1" in run) echo "Error: {refusal}" >&2; exit 125;; image) exit 1;; esac'
    calls = tool("docker", script)
    study = folder.config("experiments: {precision: {}}", "runtime: docker\n").study()
    plan = steps.RunPlan(study=study, scheduled=False, targets=["report"])
    for attempted in (
        lambda: attempt.require_runnable(study, study.jobs, engines.choose(study)),
        lambda: steps._write("image", plan, folder.path / "plan"),
    ):
        with pytest.raises(RigError, match=said) if said else nullcontext():
            attempted()
    runs = [line for line in calls.read_text().splitlines() if line.startswith("run")]
    assert ["--pull=missing" in line for line in runs] == [False, True]
    assert all("device=GPU-a" in line and "nvidia/cuda:13.0" in line for line in runs)
    assert ("build --tag" in calls.read_text()) == (said is None)
    assert (said or "") in attempt._diagnose(refusal)


def test_an_archive_does_not_name_another_users_program(tmp_path):
    warning = "busy: the process bob-train.py (pid 12) used 55% of our GPU"
    assert Scrubber(tmp_path, b"").scrub_json([warning]) == [
        "busy: another process used 55% of our GPU"
    ]


def test_a_job_in_a_container_can_ask_the_host_about_its_gpu(folder, tool):
    asking = """
    import sys, time
    from pathlib import Path
    from torchrig.hardware import gpu_watch
    watch = gpu_watch.folder_of(Path(sys.argv[-2]).parent, 0)
    print(*gpu_watch.GpuWatchClient(watch, "GPU-a").causes_since(time.time(), is_idle=True))
    """
    answers = (
        "*apps*) echo GPU-a, 8388608, blender;; *utilization*) echo GPU-a, 90;; pmon) exit 1;;"
    )
    tool("nvidia-smi", f'case "$1" in {answers} *) echo 0, GPU-a, Some GPU, 580.1, 1;; esac')
    tool("docker", f'[ "$1" = run ] && exec {sys.executable} asking.py "$@"; echo sha256:1')
    folder.write("asking.py", asking).config("experiments: {precision: {}}", "runtime: docker\n")
    found = attempt.run_job(study := folder.study(), study.jobs[0], scheduled=False)
    assert "used 90% of our GPU, which is shared with the process blender" in found["reason"]
