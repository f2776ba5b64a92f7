import shutil

import numpy as np
import pytest
import torch
from torch import nn

import torchrig
from torchrig.core.errors import RigError


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(12, 8, sparse=True)
        self.body = nn.Sequential(nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2))
        self.drop, self.head = nn.Dropout(0.2), nn.Linear(8, 3)

    def forward(self, ids):
        return {"logits": self.head(self.drop(self.body(self.embed(ids).mT).mean(-1)))}


def ids():
    return torch.randint(12, (6, 20))


@pytest.fixture(scope="module")
def saved_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    assert torchrig.compare(Net(0), None, ids(), save=folder).ok
    return folder


@pytest.mark.parametrize(
    "options",
    [{}, {"autocast": torch.bfloat16}, {"autocast": torch.float16}, {"dtype": torch.bfloat16}],
    ids=str,
)
def test_other_random_weights_and_inputs_are_sound_in_any_precision(saved_folder, options):
    diagnosis = torchrig.compare(Net(1), None, ids(), against=saved_folder, **options)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)
    assert options or max(row.maximum for row in diagnosis.end_to_end) < 1e-5


def test_a_library_that_has_changed_is_named_though_it_agrees_with_itself(
    saved_folder, monkeypatch
):
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: nn.functional.leaky_relu(x, 0.001))
    assert torchrig.compare(Net(1), None, ids()).ok
    diagnosis = torchrig.compare(Net(1), None, ids(), against=saved_folder)
    assert diagnosis.culprits == ["body.2"] and diagnosis.complete


@pytest.mark.parametrize(("gain", "culprits"), [(1.0, []), (1.01, [""])])
def test_a_version_that_no_longer_calls_a_module_is_judged_in_its_parent(
    saved_folder, gain, culprits
):
    model = Net(1)

    def forward(ids):
        pooled = model.drop(model.body(model.embed(ids).mT).mean(-1))
        return {"logits": gain * pooled @ model.head.weight.T + model.head.bias}

    model.forward = forward
    diagnosis = torchrig.compare(model, None, ids(), against=saved_folder)
    assert diagnosis.culprits == culprits and diagnosis.complete, str(diagnosis)


def test_the_folder_holds_json_and_plain_arrays_alone(saved_folder):
    files = [path for path in saved_folder.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".npy"}
    assert all(
        np.load(p, allow_pickle=False).dtype.kind in "fib" for p in files if p.suffix == ".npy"
    )


class Adapted(nn.Module):
    def __init__(self, has_adapter=True, **norm):
        super().__init__()
        self.base, self.norm = nn.Linear(8, 8), nn.LayerNorm(8, **norm)
        self.down = nn.Linear(8, 2, bias=False) if has_adapter else None
        self.up = nn.Linear(2, 8, bias=False) if has_adapter else None
        if has_adapter:
            nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.norm(self.base(x) + (self.up(self.down(x)) if self.up else 0))


def frozen(model, name):
    model.get_submodule(name).requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("saved", "candidate", "said", "culprits"),
    [
        (Adapted(), Adapted(elementwise_affine=False), "reference has norm.weight", ["norm"]),
        (Adapted(), Adapted(has_adapter=False), "reference has down.weight", ["down", "up"]),
        (Adapted(), frozen(Adapted(), "norm"), "reference trains norm.weight", ["norm"]),
        (frozen(Adapted(), "norm"), Adapted(), "candidate trains norm.weight", ["norm"]),
        (
            frozen(Adapted(), "norm"),
            frozen(Adapted(bias=False), "norm"),
            "reference has norm.bias",
            [],
        ),
        (Adapted(), frozen(Adapted(), ""), "reference trains base.weight", []),
    ],
)
def test_a_weight_that_only_one_side_has_or_trains_is_said(
    saved, candidate, said, culprits, tmp_path
):
    torchrig.compare(saved, None, torch.randn(4, 8), save=tmp_path)
    diagnosis = torchrig.compare(candidate, None, torch.randn(4, 8), against=tmp_path)
    assert f"Only the {said}" in str(diagnosis)
    assert sorted(diagnosis.culprits) == culprits and not (diagnosis.ok and diagnosis.complete)


def test_a_tied_weight_is_not_taken_for_a_lost_one(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    torchrig.compare(model, None, torch.randn(4, 8), save=tmp_path)
    diagnosis = torchrig.compare(model, None, torch.randn(4, 8), against=tmp_path)
    assert diagnosis.ok and diagnosis.complete and "Only the" not in str(diagnosis)


def test_an_interrupted_save_can_be_repeated(saved_folder, tmp_path):
    folder = shutil.copytree(saved_folder, tmp_path / "killed")
    (folder / "reference.json").rename(folder / ".reference.json.123.tmp")
    for path in folder.rglob("*.npy"):
        path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(RigError, match="save was interrupted"):
        torchrig.compare(Net(0), None, ids(), against=folder)
    (folder / "tensors/mine.npy").write_text("the user's")
    with pytest.raises(RigError, match=r"it holds tensors/mine\.npy"):
        torchrig.compare(Net(0), None, ids(), save=folder)
    (folder / "tensors/mine.npy").unlink()
    torchrig.compare(Net(0), None, ids(), save=folder)
    diagnosis = torchrig.compare(Net(1), None, ids(), against=folder)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)


def test_bad_folders_and_other_models_are_refused(saved_folder, tmp_path):
    with pytest.raises(RigError, match="not empty"):
        torchrig.compare(Net(0), None, ids(), save=saved_folder)
    with pytest.raises(RigError, match="no whole reference"):
        torchrig.compare(Net(0), None, ids(), against=tmp_path)
    with pytest.raises(RigError, match="another model"):
        torchrig.compare(nn.Embedding(12, 8), None, ids(), against=saved_folder)
    damaged = shutil.copytree(saved_folder, tmp_path / "damaged")
    for path in damaged.rglob("*.npy"):
        np.save(path, np.array([print], dtype=object))
    with pytest.raises(RigError, match="damaged"):
        torchrig.compare(Net(0), None, ids(), against=damaged)


class CachesItsInput(nn.Linear):
    def forward(self, x):
        self.last_input = x.detach()
        return super().forward(x)


def test_state_between_calls_leaves_a_saved_compare_incomplete(tmp_path):
    model = CachesItsInput(4, 4)
    x = torch.randn(2, 4)
    assert torchrig.compare(model, None, x, save=tmp_path / "saved").complete
    diagnosis = torchrig.compare(model, None, x, against=tmp_path / "saved")
    assert diagnosis.ok and not diagnosis.complete
