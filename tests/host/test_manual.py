"""Every snippet of the manual runs as it is printed, and every link leads somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import typer.main
from studies import ROOT, torchrig

from torchrig import cli

README = ROOT / "README.md"
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


@dataclass(frozen=True)
class Snippet:
    page: Path
    line: int
    language: str
    code: str
    text_before: str

    def __str__(self):
        return f"{self.page.name}-{self.line}"


def read_snippets(language=None, pages=PAGES):
    snippets = []
    for page in pages:
        text = page.read_text()
        for block in FENCED_BLOCK.finditer(text):
            text_before = text[: block.start()]
            line = text_before.count("\n") + 1
            if language in (None, block[1]):
                snippets.append(Snippet(page, line, block[1], block[2], text_before))
    return snippets


def run(command, folder):
    """Run a command as a user whose virtual environment is active, and return its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    return output


def run_python(snippet, folder):
    """Run a snippet in a fresh interpreter, or on the ranks that its first line asks for."""
    (folder / "snippet.py").write_text(snippet.code)
    command = [sys.executable]
    ranks = re.match(r"# torchrun --nproc-per-node (\d+)", snippet.code)
    if ranks:
        command += ["-m", "torch.distributed.run", "--nproc-per-node", ranks[1]]
        command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        command += ["--local-addr", "127.0.0.1"]
    return run([*command, "snippet.py"], folder)


def needs_results(snippet):
    """Whether the snippet reads the tutorial's results, and so runs in the tutorial's test."""
    return "torchrig.load(" in snippet.code


def test_python_is_never_marked_as_a_language_that_no_test_runs():
    languages = {snippet.language for snippet in read_snippets()}
    assert not languages & {"py", "pycon", "python3", "yml", "bash", "console"}


def test_no_python_snippet_uses_a_name_that_it_does_not_define(tmp_path):
    """Running a snippet does not show this for the bodies of its functions."""
    pytest.importorskip("ruff")
    for snippet in read_snippets("python"):
        (tmp_path / f"{snippet}.py").write_text(snippet.code)
    run([sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "."], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "snippet", [s for s in read_snippets("python") if not needs_results(s)], ids=str
)
def test_a_python_snippet_runs(snippet, tmp_path):
    if "torch.cuda.memory" in snippet.code:
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
    run_python(snippet, tmp_path)
    if "export_chrome_trace" in snippet.code:
        assert "aten::" in torchrig("trace", tmp_path / "trace.json")


@pytest.mark.slow
def test_the_experiments_of_the_manual_pass_their_checks(folder):
    snippets = read_snippets("python", [ROOT / "docs/own-experiments.md"])
    entries = ""
    for index, snippet in enumerate(snippets):
        folder.write(f"experiment{index}.py", snippet.code)
        entries += f"  e{index}: {{uses: experiment{index}.py}}\n"
    folder.config(f"experiments:\n{entries}").run("report")
    assert [folder.record(key)["status"] for key in folder.attempts()] == ["ok"] * len(snippets)


@pytest.mark.slow
def test_the_readme_prints_what_its_snippet_prints(tmp_path):
    torch = pytest.importorskip("torch")
    if f"torch {torch.__version__.partition('+')[0]} " not in README.read_text():
        pytest.skip("the README shows a fault of another version of torch")
    (snippet,) = read_snippets("python", [README])
    (printed,) = read_snippets("text", [README])

    # The simulated rounding depends on the CPU's vector instructions in its last digits.
    def round_estimate(text):
        return re.sub(r"explains ([\d.]+)", lambda m: f"explains {float(m[1]):.1g}", text).split()

    assert round_estimate(run_python(snippet, tmp_path)) == round_estimate(printed.code)


@pytest.mark.parametrize("snippet", read_snippets("sh"), ids=str)
def test_the_commands_and_flags_of_a_shell_snippet_exist(snippet):
    commands = typer.main.get_command(cli.make_app()).commands
    for line in re.findall(r"^torchrig (.*)$", snippet.code, re.M):
        name, *words = shlex.split(line.partition(" -- ")[0], comments=True)
        known_flags = set()
        for parameter in commands[name].params:
            known_flags.update(parameter.opts)
        assert {word for word in words if word.startswith("--")} <= known_flags


@pytest.mark.parametrize(
    "snippet", [s for s in read_snippets("yaml") if s.page != TUTORIAL], ids=str
)
def test_a_config_is_valid(snippet, folder):
    for example in ("own-model", "new-block", "script"):
        shutil.copytree(ROOT / "examples" / example, folder.path, dirs_exist_ok=True)
    folder.write("models/net.py", read_snippets("python", [ROOT / "docs/models.md"])[0].code)
    for name in ("norm.py", "prompts.txt", "data/tiny/0.txt"):
        folder.write(name, "")
    for name in ("traces/new", "traces/old"):
        (folder.path / name).mkdir(parents=True)

    has_experiments = "experiments:" in snippet.code
    folder.config(snippet.code, base="" if has_experiments else "experiments: {precision: {}}\n")
    assert folder.study().jobs


def configs_with_claims():
    """The tutorial and the example new-block are left out, because other tests run them."""
    tested_elsewhere = ("tutorial.md", "new-block.md")
    pages = [page for page in PAGES if page.name not in tested_elsewhere]
    return [snippet for snippet in read_snippets("yaml", pages) if "\nclaims:" in snippet.code]


@pytest.mark.slow
@pytest.mark.parametrize("snippet", configs_with_claims(), ids=str)
def test_the_documented_claims_hold_on_a_cpu(snippet, folder):
    output = folder.config(snippet.code, base="device: cpu\nruntime: host\n").run("report")
    verdicts = re.findall(r"^Claim '.*$", output, re.M)
    assert len(verdicts) == snippet.code.partition("\nclaims:")[2].count("name:")
    for verdict in verdicts:
        assert "': holds." in verdict or ("': inconclusive." in verdict and "busy" in verdict)


def tutorial_as_shell_script():
    """Join the tutorial's commands, and write each file where the sentence before it says."""
    lines = ["set -e"]
    for snippet in read_snippets(pages=[TUTORIAL]):
        if snippet.language == "sh":
            lines.append(snippet.code.replace("/path/to/torchrig", shlex.quote(str(ROOT))))
        elif snippet.language != "text":
            sentence = " ".join(snippet.text_before.split())
            verb, file = re.search(r"(Put|Add) this [a-z ]+ `([^`]+)`:$", sentence).groups()
            redirect = ">" if verb == "Put" else ">>"
            lines.append(f"cat {redirect} {file} <<'END'\n{snippet.code}END")
    return "\n".join(lines)


@pytest.mark.slow
def test_the_tutorial_runs_as_printed(tmp_path):
    script = tutorial_as_shell_script()
    has_latex = shutil.which("pdflatex") is not None
    if not has_latex:
        script = re.sub(r"^pdflatex .*$", "", script, flags=re.M)
    output = run(["bash", "-c", script], tmp_path)

    for printed in read_snippets("text", [TUTORIAL]):
        for line in printed.code.splitlines():
            is_measurement = line.startswith("A step of")
            assert (line.partition(" takes ")[0] if is_measurement else line) in output

    study = tmp_path / "accumulation"
    assert (study / "train.py").read_bytes() == (ROOT / "examples/script/train.py").read_bytes()
    assert not (study / "checkpoints").exists()
    assert len(list(study.glob("results/script/attempts/*"))) == 1  # it was measured once
    assert (study / "results/paper/figures/tradeoff.pdf").exists()
    assert (study / "paper.pdf").exists() == has_latex

    for snippet in filter(needs_results, read_snippets("python")):
        assert "eighths" in run_python(snippet, study)


def test_the_reference_is_current():
    make_page = runpy.run_path(str(ROOT / "docs/make_reference.py"))["make_page"]
    assert make_page() == (ROOT / "docs/reference.md").read_text()


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text())


def read_anchors(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)$", read_prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        assert not anchor or anchor in read_anchors(file), f"{target}#{anchor}"


def test_the_readme_links_to_every_page():
    for page in ROOT.glob("docs/*.md"):
        assert f"](docs/{page.name}" in README.read_text()
