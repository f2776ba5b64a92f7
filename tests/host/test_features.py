"""A feature is one folder and one experiment file, and nothing else has to know its name."""

import ast
import shutil

import pytest
from studies import ROOT, torchrig

from torchrig.core import locations

NEW_FEATURE = {
    "experiments/doubling.py": """
from torchrig.features.doubling.method import double

def run(ctx, *, n: int = 21):
    ctx.record("answer", double(n), unit="count")
""",
    "src/torchrig/features/doubling/__init__.py": "",
    "src/torchrig/features/doubling/method.py": "def double(n):\n    return 2 * n\n",
    "src/torchrig/features/doubling/views/__init__.py": "",
    "src/torchrig/features/doubling/views/doubling.py": """
def view(part):
    yield f"The answer is {part.one('answer')['value']}."
""",
    "src/torchrig/features/doubling/commands.py": """
def double(n: int):
    print(2 * n)

COMMANDS = [double]
""",
}


def replace(file, old, new):
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.slow
def test_a_new_feature_runs_is_shown_and_is_fingerprinted(folder, tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    for name in ("src", "experiments", "workflow", "config", "docker"):
        shutil.copytree(ROOT / name, checkout / name)
    for name, text in NEW_FEATURE.items():
        (checkout / name).parent.mkdir(exist_ok=True)
        (checkout / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(checkout / "src"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    feature = checkout / "src/torchrig/features/doubling"
    report = folder.results / "report.md"

    assert torchrig("double", 4) == "8\n"
    folder.config("experiments: {doubling: }").run("report")
    assert "The answer is 42." in report.read_text()

    measured = folder.attempts()
    replace(feature / "views/doubling.py", "The answer is", "We get")
    folder.run("report")
    assert "We get 42." in report.read_text() and folder.attempts() == measured

    replace(feature / "method.py", "2 * n", "3 * n")
    folder.run("report")
    assert "We get 63." in report.read_text()


@pytest.mark.parametrize("name", locations.EXPERIMENT_NAMES)
def test_a_built_in_experiment_imports_no_feature_but_its_own(name):
    (view,) = locations.PACKAGE.glob(f"features/*/views/{name}.py")
    imported = set()
    for node in ast.walk(ast.parse(locations.builtin_experiments()[name].read_text())):
        if isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    features = {path.split(".")[2] for path in imported if path.startswith("torchrig.features.")}
    assert features == {view.parents[1].name}
