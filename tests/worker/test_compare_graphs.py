"""Checkpointing, gradients within a forward, every kind of tensor, and code with no float64."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import torchrig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def named(reference, candidate, inputs, **options):
    diagnosis = torchrig.compare(reference, candidate, inputs, **options)
    assert diagnosis.complete, str(diagnosis)
    return diagnosis.culprits


def too_large(model, name):
    model.get_submodule(name).register_forward_hook(lambda _, __, output: 1.02 * output)
    return model


class Stack(nn.Module):
    def __init__(self, run=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.run = run
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh()) for _ in range(2)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + self.run(layer, x)
        return x


def checkpointed(**options):
    return nn.Sequential(first(), Stack(lambda layer, x: checkpoint(layer, x, **options)))


def first():
    torch.manual_seed(1)
    return nn.Linear(8, 8)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_judged_under_the_models_own_generator(reentrant):
    plain, x = nn.Sequential(first(), Stack()), torch.randn(16, 8)
    assert named(plain, checkpointed(use_reentrant=reentrant), x) == []
    assert named(checkpointed(use_reentrant=reentrant), None, x, autocast=torch.bfloat16) == []
    assert named(plain, checkpointed(use_reentrant=reentrant, preserve_rng_state=False), x) == ["1"]
    faulty = too_large(checkpointed(use_reentrant=reentrant), "1.layers.1.0")
    assert named(plain, faulty, x) == ["1.layers.1.0"]


def test_reentrant_checkpointing_of_the_first_layer_trains_nothing():
    candidate = Stack(lambda layer, x: checkpoint(layer, x, use_reentrant=True))
    diagnosis = torchrig.compare(Stack(), candidate, torch.randn(16, 8))
    assert diagnosis.culprits == [""]
    assert "is missing" in str(diagnosis)


def test_a_wrapper_that_loses_the_state_is_named_by_its_plain_name():
    candidate = Stack()
    candidate.layers[0] = checkpoint_wrapper(candidate.layers[0])
    candidate.layers[1] = checkpoint_wrapper(candidate.layers[1], preserve_rng_state=False)
    assert named(Stack(), candidate, torch.randn(16, 8)) == ["layers.1"]


class OwnNoise(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.recomputes, self.generator = recomputes, torch.Generator()

    def noisy(self, x):
        return x * torch.rand(x.shape, generator=self.generator)

    def forward(self, x):
        return checkpoint(self.noisy, x, use_reentrant=False) if self.recomputes else self.noisy(x)


@pytest.mark.parametrize("recomputes", [False, True])
def test_checkpointing_does_not_keep_a_generator_of_the_modules_own(recomputes):
    models = [nn.Sequential(first(), OwnNoise(each)) for each in (False, recomputes)]
    assert named(*models, torch.randn(16, 8)) == (["1"] if recomputes else [])


class FirstOrderTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 1 - x.tanh() ** 2
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, at):
        return torch.autograd.grad(self.energy(at.requires_grad_()).sum(), at, create_graph=True)


def test_a_forward_that_takes_a_gradient_has_its_second_derivatives_checked():
    model, x = Forces(), torch.randn(20, 3)
    assert named(model, None, x, autocast=torch.bfloat16) == []
    candidate = copy.deepcopy(model)
    candidate.energy[1].forward = FirstOrderTanh.apply
    diagnosis = torchrig.compare(model, candidate, x)
    assert diagnosis.culprits == ["energy.1"] and diagnosis.complete
    assert "second derivative" in diagnosis.faults[0].tensor


class Jacobian(Forces):
    def forward(self, at):
        return torch.func.vmap(torch.func.jacrev(self.energy))(at)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("edges", torch.rand(6, 6).round().mul(0.3).to_sparse_csr())

    def forward(self, x, more_edges):
        return self.edges @ torch.sparse.mm(more_edges, self.layer(x))


class SparseWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4).relu().to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.weight, x.T).T


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5, dtype=torch.complex64)

    def forward(self, x):
        return self.layer(torch.fft.rfft(x)).conj()


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.layer(x),))


class Float8(nn.Module):
    def forward(self, x):
        return x.to(torch.float8_e4m3fn)


class Quantised(Branch):
    def __init__(self):
        super().__init__()
        self.cast = Float8()

    def forward(self, x):
        return self.layer(self.cast(x).to(x.dtype))


def ragged():
    return torch.nested.nested_tensor([torch.randn(3, 4), torch.randn(5, 4)], layout=torch.jagged)


def bags():
    return nn.Sequential(nn.EmbeddingBag(20, 4, sparse=True), nn.Linear(4, 4))


KINDS = {
    "sparse input and buffer": lambda: (
        Graph(),
        (torch.randn(6, 4), torch.eye(6).to_sparse()),
        "layer",
    ),
    "sparse gradient": lambda: (bags(), torch.randint(20, (3, 5)), "0"),
    "sparse weight": lambda: (nn.Sequential(SparseWeight(), nn.Tanh()), torch.randn(3, 4), "0"),
    "complex": lambda: (Spectral(), torch.randn(3, 8), "layer"),
    "jagged": lambda: (nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4)), ragged(), "1"),
    "float8": lambda: (Quantised(), torch.randn(3, 4), "layer"),
    "torch.cond": lambda: (Branch(), torch.randn(3, 4), "layer"),
    "torch.func": lambda: (nn.Sequential(nn.Linear(3, 3), Jacobian()), torch.randn(5, 3), "1"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tensor_is_sound_when_healthy_and_named_when_not(kind):
    model, inputs, site = KINDS[kind]()
    assert named(model, None, inputs) == []
    torch.manual_seed(0)
    candidate = KINDS[kind]()[0]
    assert named(model, too_large(candidate, site), inputs) == [site]


class NoDouble(nn.Linear):
    def forward(self, x):
        if x.dtype == torch.float64:
            raise TypeError("this kernel takes float32 or less")
        return super().forward(x).softmax(-1)


def test_a_module_that_refuses_float64_is_judged_against_float32():
    model, x = nn.Sequential(NoDouble(64, 64)), torch.randn(16, 64)
    healthy = torchrig.compare(model, None, x, autocast=torch.bfloat16)
    assert healthy.ok and healthy.complete
    assert "NoDouble does not run in float64" in str(healthy)
    assert named(model, too_large(copy.deepcopy(model), "0"), x) == ["0"]


class Scaled(nn.Module):
    def forward(self, x, by=1.0):
        return x * by


def test_a_parent_that_passes_a_wrong_number_is_named():
    model = nn.Sequential(nn.Linear(4, 4), Scaled())
    candidate = copy.deepcopy(model)
    candidate.forward = lambda x: candidate[1](candidate[0](x), by=0.9)
    assert named(model, candidate, torch.randn(3, 4)) == [""]


def test_a_call_that_cannot_run_alone_is_judged_within_its_parent():
    class Stashes(nn.Linear):
        def forward(self, x):
            self.kept = super().forward(x) * self.gain

    class Reads(nn.Sequential):
        def forward(self, x):
            self[0](x)
            return self[0].kept

    model, candidate = Reads(Stashes(4, 4)), Reads(Stashes(4, 4))
    candidate.load_state_dict(model.state_dict())
    model[0].gain, candidate[0].gain = 1.0, 1.1
    assert named(model, None, torch.randn(3, 4)) == []
    assert len(named(model, candidate, torch.randn(3, 4))) == 1


def test_an_output_of_another_shape_is_a_fault():
    diagnosis = torchrig.compare(nn.Linear(2, 4), nn.Linear(2, 2), torch.randn(3, 2))
    assert diagnosis.faults[0].reason == "has the shape [3, 2], not [3, 4]"
