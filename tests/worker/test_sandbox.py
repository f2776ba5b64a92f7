"""A guarded command changes none of the user's files, and leaves no process and no copy."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import venv
from pathlib import Path

import guarded
import pytest
from guarded import SETTING_ASIDE, Trial, snapshot, write

from torchrig.core import locations
from torchrig.core.files import read_text
from torchrig.sandbox.commit import Checkout
from torchrig.sandbox.run import Sandbox


@pytest.fixture
def folder(tmp_path):
    names = ("log.txt", "runs/best.pt", "runs/old/a.pt", "data/train.bin")
    write(tmp_path / "work", dict.fromkeys(names, "real"))
    write(tmp_path / "disk", dict.fromkeys(("x.txt", "checkpoint-9000/model.pt"), "real"))
    (tmp_path / "work/latest").symlink_to("runs/best.pt")
    (tmp_path / "work/out").symlink_to(tmp_path / "disk")
    return tmp_path / "work"


@pytest.fixture(params=SETTING_ASIDE)
def guard(request, monkeypatch):
    if request.param == "overlay" and os.getuid() != 0:
        pytest.skip("it needs root")
    monkeypatch.setenv("TORCHRIG_GUARD", request.param)
    return request.param


def run(folder, code, command="python job.py"):
    write(folder, {"job.py": f"HERE = {str(folder)!r}\n{textwrap.dedent(code)}"})
    return Trial(folder, command).succeeded()


def run_shell(folder, code):
    write(folder, {"run.sh": code})
    return Trial(folder, "bash -eu run.sh")


@pytest.mark.parametrize("prefix", ["''", "HERE + '/'"])
def test_writes_renames_and_deletions_are_seen_only_by_the_script(folder, guard, prefix):
    trial = run(
        folder,
        f"""
        import os, shutil, sqlite3, tempfile
        from pathlib import Path
        at = lambda name: Path({prefix} + name)
        assert os.getcwd() == HERE and at("out/x.txt").resolve() == Path(HERE).parent / "disk/x.txt"
        with at("log.txt").open("a") as file:
            file.write(" and more")
        assert at("log.txt").read_text() == "real and more"
        at("latest").write_text("new")
        assert at("runs/best.pt").read_text() == "new"
        with tempfile.NamedTemporaryFile("w", dir=at("runs"), delete=False) as file:
            file.write("newer")
        os.replace(file.name, at("runs/best.pt"))
        assert at("latest").read_text() == "newer"
        shutil.move(at("runs/old"), at("runs/older"))
        shutil.copytree(at("runs"), at("backup"))
        shutil.rmtree(at("runs"))
        assert not at("runs").exists() and at("backup/older/a.pt").read_text() == "real"
        os.chmod(at("job.py"), 0o600)
        os.fchmod(os.open(at("data/train.bin"), os.O_RDONLY), 0o600)
        sqlite3.connect(at("metrics.db")).execute("create table t (a)")
        shutil.rmtree(at("../disk/checkpoint-9000"))
        at("out/x.txt").write_text("new")
        assert os.listdir(at("out")) == ["x.txt"] and at("../disk/x.txt").read_text() == "new"
        """,
    )
    assert trial.summary["guard"] == guard
    assert {"log.txt", "metrics.db", str(folder.parent / "disk/x.txt")} <= set(trial.set_aside)


def test_programs_that_are_not_python_are_guarded_too(folder, guard):
    trial = run_shell(
        folder,
        """
        rm -rf out/checkpoint-9000
        echo new | tee out/x.txt > runs/new.log
        sed -i s/real/edited/ log.txt
        ln data/train.bin linked && echo more >> linked
        exec 3< runs/best.pt; echo again > /dev/fd/3
        mkdir -p fresh/deep && cp -a runs fresh/ && cd fresh/deep
        cp /bin/cat ./program && tar cf ../all.tar -C .. runs
        ./program ../runs/new.log ../../log.txt; echo; pwd -P; ls ../../out/; find .. -name a.pt
        """,
    ).succeeded()
    expected = ["new", "edited", f"{folder}/fresh/deep", "x.txt", "../runs/old/a.pt"]
    assert trial.output.split() == expected


@pytest.mark.parametrize("guard", ["overlay", "redirect"], indirect=True)
@pytest.mark.parametrize("seed", range(4))
def test_random_operations_give_what_the_real_file_system_gives(tmp_path, guard, seed):
    program = [sys.executable, str(Path(__file__).with_name("file_operations.py")), str(seed)]
    for side in ("real", "guarded"):
        names = ("a/a/a", "a/a/b", "a/b", "b/a/c", "b/c")
        write(tmp_path / side / "work", dict.fromkeys(names, "real"))
        (tmp_path / side / "work/c").symlink_to("a/a")
    real = subprocess.check_output(program, cwd=tmp_path / "real/work", text=True)
    trial = Trial(tmp_path / "guarded/work", " ".join(program)).succeeded()
    assert trial.output.splitlines() == real.splitlines()
    assert real.count("rename None") > 0


@pytest.mark.parametrize("guard", ["overlay", "redirect"], indirect=True)
def test_a_large_file_is_not_copied_to_be_read_renamed_or_replaced(folder, guard):
    for name in ("read", "renamed", "replaced"):
        (folder / "data" / name).write_bytes(os.urandom(2**22))
    write(
        folder,
        {
            "job.py": """
            import os
            assert len(open("data/read", "rb").read()) == 2**22
            os.rename("data/renamed", "data/other")
            open("data/replaced", "w").close()
            os.rename("data", "moved")
            assert len(open("moved/other", "rb").read()) == 2**22
            """
        },
    )
    sandbox = Sandbox("python job.py", folder, "", {})
    with sandbox.running():
        with pytest.raises(Exception, match="ended before"):
            sandbox.wait()
        sizes = subprocess.check_output(["du", "-sk", sandbox.layout.copies])
    assert int(sizes.split()[0]) < 1024


LAUNCHERS = {
    "a script's own path": "echo '#!/bin/sh -e\necho $0 $2' > t; chmod +x t; ./t a b",
    "a new interpreter": 'ln -s /bin/sh s; echo "#!$PWD/s\necho ran" > t; chmod +x t; ./t',
    "links in a tar file": "tar cf a.tar latest runs; mkdir x; tar xf a.tar -C x; cat x/latest",
    "a named pipe": "mkfifo pipe; echo through > pipe & cat pipe",
    "a lock": "flock log.txt sh -c 'exec 9> log.txt; flock -n 9 || echo held'",
    "the umask": "umask 077; mkdir a; touch b; mkfifo c; stat -c %a a b c",
    "a file made by mknod": """python -c 'import os; os.mknod("a", 0o640)'; stat -c '%a %F' a""",
    "a file that is moved while open": 'exec 3> a; mv a "$TMPDIR"; echo late >&3; cat "$TMPDIR/a"',
    "its own output": "echo first; echo second > /dev/stderr",
    "file flags": "chattr +d log.txt 2> /dev/null || true",
}
PROGRAMS = {
    "a socket in its own TMPDIR": """
        import multiprocessing.connection as mc, os, socket
        with mc.Listener("socket") as server, socket.socket(socket.AF_UNIX) as client:
            client.connect("socket")
            client.send(b"hello")
            print(os.read((accepted := server.accept()).fileno(), 5))
        print(os.path.exists("socket"))
    """,
    "a generated module": """
        import importlib.util, time
        importlib.util.find_spec("absent"), time.sleep(0.02)
        open("generated.py", "w").write("print('generated')")
        import generated
    """,
    "removing while listing": """
        import os
        open("runs/x.tmp", "w").close()
        names = [e.name for e in os.scandir("runs") if e.name != "x.tmp" or os.remove(e)]
        print(sorted(names))
    """,
    "access to a descriptor": """
        import ctypes, os
        AT_EMPTY_PATH = 0x1000
        for file in (open("log.txt"), open("new.txt", "w")):
            print(ctypes.CDLL(None).faccessat(file.fileno(), b"", os.R_OK, AT_EMPTY_PATH))
    """,
    "an old descriptor": """
        import os
        old = os.open("log.txt", os.O_RDONLY)
        open("log.txt", "w").write("new")
        os.fchmod(old, 0o600)
        print(open("log.txt").read())
    """,
    "signals": """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        print(all(os.path.exists("log.txt") and os.listdir("runs") for _ in range(2000)))
        signal.setitimer(signal.ITIMER_REAL, 0)
    """,
}


@pytest.mark.parametrize("guard", ["overlay", "redirect"], indirect=True)
@pytest.mark.parametrize("case", [*LAUNCHERS, *PROGRAMS])
def test_an_awkward_command_prints_what_it_prints_alone(folder, guard, case, tmp_path_factory):
    launcher = LAUNCHERS.get(case, f"{sys.executable} job.py")
    write(folder, {"run.sh": launcher, "job.py": PROGRAMS.get(case, "")})
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("alone") / "work", symlinks=True)
    variables = os.environ | {"TMPDIR": str(copy.parent)}
    alone = subprocess.check_output(
        ["bash", "-eu", "run.sh"], cwd=copy, env=variables, stderr=subprocess.STDOUT, text=True
    )
    assert Trial(folder, "bash -eu run.sh").succeeded().output == alone


def test_the_hooks_stay_out_of_an_environment_that_a_new_link_leads_to(folder, guard):
    venv.create(environment := folder.parent / "environment")
    code = f"""
        ln -s {environment} .venv
        PYTHONPATH= .venv/bin/python -c 'import sys; print("torchrig" in sys.modules)'
    """
    assert run_shell(folder, code).succeeded().output.split() == ["True"]


@pytest.mark.parametrize(
    "launcher",
    [
        "mkdir -p outputs/1; cd outputs/1; cat ../../data/train.bin",
        "ln -s data linked; cat linked/train.bin",
        'ln -s "$PWD/data" "$TMPDIR/staged"; cd "$TMPDIR"; cat staged/train.bin',
        "ln data/train.bin other; cat other",
        "mv data moved; cat moved/train.bin",
        "touch new; mv -n new data/train.bin || true; cat data/train.bin",
        "dd if=/dev/null of=data/train.bin conv=excl,notrunc || cat data/train.bin",
    ],
)
def test_a_read_is_seen_under_any_name(folder, guard, launcher):
    read = run_shell(folder, launcher).succeeded().summary["use"]["read"]
    assert str(folder / "data/train.bin") in read


def test_a_file_that_was_only_looked_for_is_noted(folder, guard):
    code = "[ -f local.env ] || [ -r made.env ] || touch made.env"
    sought = run_shell(folder, code).succeeded().summary["use"]["sought"]
    assert str(folder / "local.env") in sought and str(folder / "made.env") not in sought


def test_a_long_listing_is_whole_and_can_be_abandoned(folder, guard):
    write(folder / "many", {f"file-with-a-long-name-{i}": "" for i in range(1500)})
    code = """
        import os
        os.remove("many/file-with-a-long-name-7")
        open("many/new", "w").close()
        next(os.scandir("many"))
        names = os.listdir("many")
        assert len(names) == len(set(names)) == 1500 and "new" in names
    """
    run(folder, code)


def test_native_writers_and_loader_workers_run_and_memory_is_guarded_too(folder, guard):
    pytest.importorskip("safetensors")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        write(Path(in_memory), {"last.pt": "real"})
        code = f"""
            import torch
            from safetensors.torch import load_file, save_file
            for name in ("runs/best.pt", "out/x.txt", "{in_memory}/last.pt"):
                torch.save({{"a": torch.ones(1)}}, name)
                assert torch.load(name)["a"] == 1
                save_file({{"a": torch.zeros(1)}}, name)
                assert load_file(name)["a"] == 0
            assert sum(torch.utils.data.DataLoader(range(10), num_workers=1)) == 45
        """
        run(folder, code)
        assert Path(in_memory, "last.pt").read_text() == "real"


def test_only_known_caches_are_really_written(folder, guard, tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    write(home, {".triton/old": "", ".cache/mine/last.pt": "real", "rlhf/last.pt": "real"})
    (home / ".triton/trap").symlink_to(home / "rlhf/last.pt")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("HF_HUB_CACHE", str(home / "rlhf"))  # which is no cache alone
    for name in ("XDG_CACHE_HOME", "TORCH_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    code = """
        mkdir -p ~/.cache/torch/hub
        echo new | tee ~/.triton/{new,trap} ~/.cache/torch/hub/new ~/{.cache/mine,rlhf}/last.pt
    """
    run_shell(folder, code).succeeded()
    contents = {str(p.relative_to(home)): p.read_text() for p in home.rglob("*") if p.is_file()}
    assert {name for name, text in contents.items() if text == "new\n"} == {
        ".triton/new",
        ".cache/torch/hub/new",
    }


@pytest.mark.parametrize("launcher", ["PYTHONPATH=. python", "env -i $(which python) -I"])
def test_the_hooks_load_whatever_a_launcher_does_to_the_variables(folder, guard, launcher):
    code = f"""{launcher} -c 'import sys; print("torchrig.sandbox.inside" in sys.modules)'"""
    assert run_shell(folder, code).succeeded().output.split() == ["True"]
    assert not list(Path(sys.prefix).glob("lib/*/site-packages/torchrig-sandbox.pth"))


def test_a_program_that_would_start_the_script_elsewhere_is_denied(folder, guard):
    write(folder, {"bin/srun": "#!/bin/sh\necho started"})
    (folder / "bin/srun").chmod(0o755)
    trial = run_shell(folder, "PATH=$PWD/bin:$PATH srun python train.py")
    assert f"The guard denied running {folder}/bin/srun" in trial.error
    assert "started" not in trial.output


def test_a_commit_is_seen_at_the_real_paths(folder, guard, tmp_path_factory):
    files = tmp_path_factory.mktemp("commit")
    write(files, {"run.sh": '#!/bin/sh\necho "$0"; cat log.txt data/* gone/*; ls runs/old'})
    write(files, {"log.txt": "then\n", "gone/file": "\nback\n"})
    write(folder, {"run.sh": "#!/bin/sh\necho today"})
    for top in (files, folder):
        (top / "run.sh").chmod(0o755)
    checkout = Checkout("abc", str(files), str(folder), ["runs/old/a.pt"])
    trial = Trial(folder, "./run.sh", checkout=checkout).succeeded()
    assert trial.output.split() == ["./run.sh", "then", "real", "back"] and not trial.set_aside


def test_every_programs_reads_are_seen_and_a_file_that_it_made_is_no_input(folder, guard):
    resolving = "class DataFilesList(list):\n    def __init__(self, files): self += files"
    write(folder, {"datasets/data_files.py": resolving, "cached.jsonl": ""})
    code = """
        cat out/x.txt; cd runs; cat ../log.txt; echo new > best.pt; cat best.pt /etc/passwd; cd ..
        python -c 'from datasets.data_files import *; DataFilesList(["cached.jsonl", "hf://a"])'
    """
    read = map(Path, run_shell(folder, code).succeeded().summary["use"]["read"])
    names = {os.path.relpath(path, folder) for path in read if path.is_file()}
    assert names == {"run.sh", "out/x.txt", "log.txt", "datasets/data_files.py", "cached.jsonl"}


def test_a_secret_that_the_launcher_exports_is_not_shown(folder):
    code = """
        export HF_TOKEN=$(echo made)up1234
        python -c 'import os; exit("logging in with " + os.environ["HF_TOKEN"])'
    """
    assert "logging in with {secret:HF_TOKEN}" in run_shell(folder, code).error


def test_trackers_are_off_and_no_shell_reads_the_command(folder):
    code = """
        import os, sys
        assert os.environ["WANDB_MODE"] == "disabled" and os.environ["MINE"] == "a b"
        assert sys.argv[1:] == ["$HOME", ";", "touch", "x y", ">", "log.txt"], sys.argv
    """
    run(folder, code, "MINE='a b' WANDB_MODE=online python job.py $HOME ; touch 'x y' > log.txt")


def test_a_daemon_does_not_outlive_the_run(folder):
    code = """
        import subprocess, sys
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    """
    assert not Path(f"/proc/{int(run(folder, code).output)}").exists()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_no_process_and_no_copy_outlives_a_killed_job(
    folder, guard, with_supervisor, tmp_path_factory, monkeypatch
):
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    write(folder, {"run.sh": "echo new > log.txt; echo $$ $PPID; exec sleep 600"})
    from_job, to_test = os.pipe()
    if (job := os.fork()) == 0:
        sandbox = Sandbox("bash run.sh", folder, "", {})
        with sandbox.running():
            wait_until(lambda: read_text(sandbox.output))
            os.write(to_test, sandbox.output.read_bytes())
            time.sleep(600)
    command, supervisor = map(int, os.read(from_job, 100).split())
    for pid in [supervisor, job] if with_supervisor else [job]:
        os.kill(pid, signal.SIGKILL)
    os.waitpid(job, 0)
    wait_until(lambda: not read_text(Path(f"/proc/{command}/cmdline")))
    if with_supervisor:
        assert list(temporary.iterdir())
        Trial(folder, "true").succeeded()
    wait_until(lambda: not list(temporary.iterdir()))


ONE_TRIAL = """
import sys
from pathlib import Path
from torchrig.core.errors import RigError
from torchrig.sandbox.run import Sandbox
sandbox = Sandbox("bash -eu run.sh", Path.cwd(), "", {})
with sandbox.running():
    try:
        sandbox.wait()
    except RigError as error:
        print(sandbox.summary()["guard"], error)
"""
ROTATES = """
rm -r ../project/mine/step-9000
mv ../project/mine/last.pt ../project/mine/before.pt
mkdir ../project/mine/step-1 && echo new > ../project/mine/step-1/model.pt
"""
NO_NAMESPACES = (guarded.UNSHARE, guarded.MOUNT)


@pytest.fixture
def as_ordinary_user():
    """The user's folder lies in a project's, which belongs to somebody else, as on a cluster."""
    python = shutil.which("python3", path="/usr/bin")
    if os.getuid() != 0 or python is None:
        pytest.skip("it needs root, and a Python that any user can run")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        top = Path(name)
        top.chmod(0o755)
        shutil.copytree(locations.PACKAGE, top / "src/torchrig")
        write(top / "project/mine", {"last.pt": "real", "step-9000/model.pt": "real"})
        (top / "work").mkdir()
        subprocess.run(["chown", "-R", "4321:4321", top / "work", top / "project/mine"], check=True)

        def run(launcher, *forbidden, **variables):
            def prepare():
                guarded.become_an_ordinary_user()
                guarded.forbid(*forbidden)

            write(top / "work", {"run.sh": launcher})
            before = snapshot(top / "project")
            variables |= {"PYTHONPATH": str(top / "src"), "PATH": "/usr/bin:/bin", "HOME": name}
            said = subprocess.check_output(
                [python, "-c", ONE_TRIAL],
                cwd=top / "work",
                env=variables,
                preexec_fn=prepare,
                text=True,
            )
            return said, snapshot(top / "project") == before

        yield run


@pytest.mark.parametrize("forbidden", [(), NO_NAMESPACES, (*NO_NAMESPACES, guarded.LANDLOCK)])
def test_an_ordinary_user_saves_in_a_shared_folder_also_without_namespaces(
    as_ordinary_user, forbidden
):
    said, is_unchanged = as_ordinary_user(ROTATES, *forbidden)
    assert said.startswith("redirect `bash -eu run.sh` ended before") and is_unchanged


@pytest.mark.parametrize(
    ("forbidden", "launcher", "guard", "denied"),
    [
        ([guarded.SECCOMP], ROTATES, "user-overlay", "step-9000"),
        ([guarded.SECCOMP, *NO_NAMESPACES], ROTATES, "read-only", "step-9000"),
        ([guarded.PTRACE], "mkdir new; cd new", "redirect", "work/new"),
        ([], "mknod disk b 7 0", "redirect", "work/disk"),
    ],
)
def test_a_write_that_cannot_be_set_aside_is_denied_by_name(
    as_ordinary_user, forbidden, launcher, guard, denied
):
    said, is_unchanged = as_ordinary_user(launcher, *forbidden)
    assert said.startswith(guard) and is_unchanged
    assert denied in said.partition("The guard denied")[2].partition("The end of its output")[0]


def test_with_no_guard_it_runs_only_after_the_user_has_opted_out(as_ordinary_user):
    nothing = (guarded.SECCOMP, guarded.LANDLOCK, *NO_NAMESPACES)
    said, is_unchanged = as_ordinary_user(ROTATES, *nothing)
    assert "was not run" in said and "TORCHRIG_GUARD=off" in said and is_unchanged
    said, is_unchanged = as_ordinary_user(ROTATES, *nothing, TORCHRIG_GUARD="off")
    assert said.startswith("off") and not is_unchanged


def test_a_commit_is_never_laid_over_the_real_files(folder, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TORCHRIG_GUARD", "off")
    checkout = Checkout("abc", str(tmp_path_factory.mktemp("commit")), str(folder), ["log.txt"])
    sandbox = Sandbox("true", folder, "", {}, checkout=checkout)
    with sandbox.running(), pytest.raises(Exception, match="A commit needs a guard"):
        sandbox.wait()
    assert (folder / "log.txt").exists()
