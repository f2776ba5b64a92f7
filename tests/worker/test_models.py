import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from torchrig.core.errors import RigError
from torchrig.features.profiler import profiler
from torchrig.models import architectures, catalog
from torchrig.models.padding import pad_hidden
from torchrig.models.training import Trainer
from torchrig.models.workload import Sizes

CPU = torch.device("cpu")
OWN = """
import torch
from sibling_of_own import Net

def build():
    inputs = {"x": torch.randn(4, 3), "scale": torch.ones(4, 1)}
    return Net(), inputs, lambda out: out.square().mean()

def wrong():
    return Net()
"""
SIBLING = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, x, scale):
        return super().forward(x) * scale
"""


def flops_of(call, folder):
    found = profiler.trace(call, CPU, folder / "trace.json.gz", steps=1)
    return {kind: steps[0][0] for kind, steps in profiler.Events(found, CPU, 1).work().items()}


@pytest.mark.parametrize(
    ("name", "parameters", "gflop"),
    [("resnet18", 11_689_512, 3.628), ("resnet50", 25_557_032, 8.178)],
)
def test_resnets_match_the_published_counts(name, parameters, gflop, tmp_path):
    work = catalog.load(name, Sizes(batch=1, pixels=224, classes=1000))
    assert work.describe()["parameters"] == parameters
    assert sum(flops_of(work.forward, tmp_path).values()) / 1e9 == pytest.approx(gflop, abs=0.002)


def test_cyclegan_matches_the_published_count():
    assert catalog.load("cyclegan").describe()["parameters"] == 11_378_179


def test_attention_is_counted_as_the_formula_says(tmp_path):
    work = catalog.load("transformer_small", Sizes(batch=2, tokens=16))
    found = flops_of(work.forward, tmp_path)
    assert found == {"matmul": 2 * 2 * 16 * 12 * 64**2, "attention": 4 * 2 * 16**2 * 64}
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        work.forward()
    assert sum(found.values()) == counter.get_total_flops()


def test_backward_convolutions_are_counted_as_torch_counts_them(tmp_path):
    work = catalog.load("cyclegan_small", Sizes(pixels=16))
    with FlopCounterMode(display=False) as counter:
        Trainer([work], CPU).backward()
    assert (
        flops_of(Trainer([work], CPU).backward, tmp_path)["convolution"]
        == counter.get_total_flops()
    )


def test_attention_is_causal_and_keeps_samples_apart():
    block, x = architectures.TransformerBlock(32, 4), torch.randn(2, 6, 32)
    changed = x.clone()
    changed[0, 3] = torch.randn(32)
    moved = (block(x) - block(changed)).abs().amax(-1) > 1e-6
    assert moved.tolist() == [[False] * 3 + [True] * 3, [False] * 6]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.GELU(), nn.Sigmoid()])
def test_padding_keeps_the_outputs(activation):
    model = nn.Sequential(nn.Linear(7, 50), activation, nn.Linear(50, 3)).double()
    x = torch.randn(9, 7, dtype=torch.float64)
    before = model(x)
    pad_hidden(model[0], model[2])
    assert model[0].weight.shape == (64, 7)
    torch.testing.assert_close(model(x), before, rtol=0, atol=1e-15)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "own.py").write_text(OWN)
    (folder / "sibling_of_own.py").write_text(SIBLING)
    return folder / "own.py"


def test_a_users_file_with_dict_inputs_and_a_sibling(own):
    work = catalog.load(f"{own}:build", batch=6)
    assert work.describe()["inputs"] == "6 x 3, 6 x 1"
    assert work.loss(work.forward()) == work.forward().square().mean()


@pytest.mark.parametrize(
    ("function", "said"),
    [("biuld", "Did you mean 'build'"), ("wrong", r"must return \(module, inputs\)")],
)
def test_a_wrong_function_is_named(own, function, said):
    with pytest.raises(RigError, match=said):
        catalog.load(f"{own}:{function}")


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_weights_are_loaded(tmp_path, suffix):
    state, file = catalog.load("mlp", seed=7).module.state_dict(), tmp_path / f"w{suffix}"
    (torch.save if suffix == ".pt" else pytest.importorskip("safetensors.torch").save_file)(
        state, file
    )
    work = catalog.load("mlp", weights=str(file))
    assert torch.equal(work.module.fc1.weight, state["fc1.weight"])
    with pytest.raises(RigError, match="does not fit"):
        catalog.load("resnet_small", weights=str(file))


def test_a_pickled_object_is_not_taken_for_weights(tmp_path):
    torch.save(architectures.mlp(), tmp_path / "w.pt")
    with pytest.raises(RigError, match="does not hold weights"):
        catalog.load("mlp", weights=str(tmp_path / "w.pt"))


def test_a_missing_extra_is_named_with_its_install_command():
    with pytest.raises(RigError, match="pip install not-here"):
        catalog.need("not_here", "not-here")


def test_an_uneven_batch_is_refused():
    with pytest.raises(RigError, match="multiple of 2"):
        catalog.load("mlp", batch=5).chunks(2)


@pytest.mark.parametrize(("model", "heads"), [("transformer", 24), ("transformer_small", 8)])
def test_the_default_block_has_whole_heads_on_eight_ranks(model, heads):
    work = catalog.load(model, Sizes(shards=8))
    assert (
        work.module.attention.heads == heads and f"{heads} heads" in work.describe()["definition"]
    )
    assert not catalog.load(model, Sizes(shards=4)).definition


def test_resnet_is_the_presets_and_is_named_for_the_one_that_runs():
    work = catalog.load("resnet", catalog.Sizes(resnet="resnet_small"))
    assert work.describe() == catalog.load("resnet_small").describe()
