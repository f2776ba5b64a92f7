"""Faults between modules, which only the candidate's real, whole run shows."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import torchrig
from benchmarks.subjects import SUBJECTS

PRECISIONS = pytest.mark.parametrize("options", [{}, {"autocast": torch.bfloat16}], ids=str)


def chain(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), *middle, nn.Linear(8, 4))


def batch():
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(1))


def diagnose(reference, candidate, **options):
    diagnosis = torchrig.compare(reference, candidate, batch(), **options)
    assert diagnosis.complete, str(diagnosis)
    return diagnosis


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, overwrites):
        ctx.overwrites, doubled = overwrites, 2 * x
        if overwrites == "input" or overwrites == x.dtype:
            x.data.zero_()
        return doubled

    @staticmethod
    def backward(ctx, gradient):
        doubled = 2 * gradient
        if ctx.overwrites == "gradient":
            gradient.mul_(-1)
        return doubled, None


class Kernel(nn.Module):
    def __init__(self, overwrites=None):
        super().__init__()
        self.overwrites = overwrites

    def forward(self, x):
        return Doubling.apply(x, self.overwrites)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@PRECISIONS
def test_only_the_kernels_whose_overwrite_does_harm_are_named(options):
    def make(how):  # a Tanh saves its output, and a Linear does not
        torch.manual_seed(2)
        return chain(Kernel(how), nn.Linear(8, 8), Kernel(how), nn.Tanh(), Kernel(how))

    diagnosis = diagnose(make(None), make("input"), **options)
    assert sorted(diagnosis.culprits) == ["2", "6"]
    assert "overwrites its input[0]" in str(diagnosis)


def test_a_harmless_overwrite_is_sound():
    def make(how):
        return nn.Sequential(chain(), Kernel(how))

    assert diagnose(make(None), make("input")).ok


def test_an_overwrite_that_only_the_half_precision_kernel_makes():
    diagnosis = diagnose(chain(Kernel()), chain(Kernel(torch.bfloat16)), dtype=torch.bfloat16)
    assert diagnosis.culprits == ["2"] and diagnosis.faults[0].precision == "bfloat16"


def test_a_gradient_that_a_residual_shares_is_overwritten():
    def make(how):
        return chain(Residual(nn.Sigmoid(), Kernel(how)))

    diagnosis = diagnose(make(None), make("gradient"))
    assert diagnosis.culprits == ["2.1"] and "overwrites the gradient of its output" in str(
        diagnosis
    )


def test_a_parents_own_code_overwrites_what_its_child_saved():
    def make(how):
        block = nn.Sequential(nn.Sigmoid())
        block.forward = lambda x: Doubling.apply(block[0](x), how)
        return chain(block)

    assert diagnose(make(None), make("input")).culprits == ["2"]


class SquareInScratch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scratch):
        ctx.x = scratch.copy_(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.x, None


class Square(nn.Module):
    def __init__(self, scratch=None):
        super().__init__()
        self.scratch = scratch

    def forward(self, x):
        return x * x if self.scratch is None else SquareInScratch.apply(x, self.scratch)


def test_scratch_memory_that_two_modules_share():
    plain, scratch = chain(Square(), Square()), torch.zeros(16, 8)
    assert diagnose(plain, chain(Square(scratch), Square(scratch.clone()))).ok
    diagnosis = diagnose(plain, chain(Square(scratch), Square(scratch)))
    assert diagnosis.culprits == ["2"] and "state or memory" in str(diagnosis)


class SetsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x.detach(), weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        ctx.weight.grad = gradient.T @ ctx.x
        return gradient @ ctx.weight, None


def tied(is_tied=True):
    model = chain(nn.Linear(8, 8))
    model[2].weight = model[0].weight if is_tied else nn.Parameter(model[0].weight.detach().clone())
    return model


def test_a_tied_weight_that_keeps_one_gradient():
    candidate = tied()
    for layer in (candidate[0], candidate[2]):
        layer.forward = lambda x, own=layer: SetsItsGradient.apply(x, own.weight) + own.bias
    diagnosis = diagnose(tied(), candidate)
    assert diagnosis.culprits == ["0"] and "keeps only one of its gradients" in str(diagnosis)


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_tie_that_only_one_side_has(side):
    diagnosis = diagnose(tied(side == "reference"), tied(side == "candidate"))
    assert diagnosis.culprits == ["2"]
    assert f"2.weight is tied to 0.weight only in the {side}" in str(diagnosis)


@pytest.mark.parametrize("side", ["reference", "candidate"])
def test_a_weight_that_only_one_side_has_or_trains(side):
    def culprits(more, less):
        diagnosis = diagnose(*((more, less) if side == "reference" else (less, more)))
        assert f"Only the {side}" in str(diagnosis)
        return diagnosis.culprits

    norm, bare = nn.LayerNorm(8), nn.LayerNorm(8, elementwise_affine=False)
    assert culprits(chain(norm), chain(bare)) == ["2"]
    frozen = copy.deepcopy(norm).requires_grad_(False)
    assert culprits(chain(norm), chain(frozen)) == ["2"]
    models = (chain(frozen), chain(bare)) if side == "reference" else (chain(bare), chain(frozen))
    diagnosis = torchrig.compare(*models, batch())
    assert (
        diagnosis.ok
        and not diagnosis.complete
        and f"Only the {side} has 2.weight" in str(diagnosis)
    )


def test_a_weight_under_another_name_is_paired_and_judged():
    candidate = chain()
    nn.utils.parametrize.register_parametrization(candidate[0], "weight", nn.Identity())
    diagnosis = torchrig.compare(chain(), candidate, batch())
    assert diagnosis.ok and diagnosis.complete and "other names" in str(diagnosis)
    nn.utils.parametrize.register_parametrization(candidate[0], "weight", nn.Tanh())
    assert torchrig.compare(chain(), candidate, batch()).culprits == ["0"]


class Scaled(nn.Linear):
    def __init__(self, is_wrong=lambda x: False):
        torch.manual_seed(3)
        super().__init__(8, 8)
        self.is_wrong = is_wrong

    def forward(self, x):
        return super().forward(x) * (1.01 if self.is_wrong(x) else 1.0)


def test_a_path_for_inputs_that_need_no_gradient():
    wrong = Scaled(lambda x: not x.requires_grad)
    diagnosis = diagnose(nn.Sequential(Scaled(), chain()), nn.Sequential(wrong, chain()))
    assert diagnosis.culprits == ["0"] and "only the real run takes" in str(diagnosis)


def test_a_weight_that_gets_no_gradient_in_a_real_step():
    model = chain()
    first = model[0]
    first.forward = lambda x: F.linear(
        x, first.weight if x.requires_grad else first.weight.detach(), first.bias
    )
    diagnosis = diagnose(chain(), model)
    assert diagnosis.culprits == ["0"] and "the gradient of 0.weight is missing" in str(diagnosis)


def test_a_path_under_no_grad_is_judged_where_the_user_takes_it():
    model, candidate = chain(Scaled()), chain(Scaled(lambda _: not torch.is_grad_enabled()))
    assert diagnose(model, candidate).ok
    for without_gradients in (torch.no_grad, torch.inference_mode):
        with without_gradients():
            assert diagnose(model, candidate).culprits == ["2"]
    diagnosis = diagnose(model.eval(), candidate.eval())
    assert diagnosis.culprits == ["2"] and "under no_grad" in str(diagnosis)


def test_a_gradient_that_autocasts_cache_loses():
    model = chain()
    first = model[0]

    def forward(x):
        with torch.no_grad():  # this puts a copy of the weight that has no graph in the cache
            F.linear(x, first.weight)
        return F.linear(x, first.weight, first.bias)

    first.forward = forward
    hidden = torch.autocast("cpu", torch.bfloat16)(model)(batch())
    is_lost = torch.autograd.grad(hidden.sum(), first.weight, allow_unused=True)[0] is None
    assert diagnose(model, None, autocast=torch.bfloat16).culprits == ["0"] * is_lost


class Caching(nn.Linear):
    def __init__(self, caches=None):
        torch.manual_seed(3)
        super().__init__(8, 8)
        self.caches, self.cached = caches, None

    def forward(self, x):
        values = {"weight": self.weight.detach(), "input": x.detach()}
        if self.caches:
            if self.cached is None:
                self.cached = values[self.caches].clone()
            values[self.caches] = self.cached
        return super().forward(x) + F.linear(values["input"], values["weight"])


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("caches", ["weight", "input"])
def test_a_cache_that_is_stale_in_the_second_call(caches, has_run):
    candidate = chain(Caching(caches))
    if has_run:
        candidate(batch())
    diagnosis = diagnose(chain(Caching()), candidate)
    assert diagnosis.culprits == ["2"] and "spoils the second" in str(diagnosis)


def test_a_cache_that_only_inference_fills():
    candidate = chain(Caching()).eval()
    candidate[2].register_forward_pre_hook(
        lambda module, _: setattr(module, "caches", None if torch.is_grad_enabled() else "input")
    )
    assert diagnose(chain(Caching()).eval(), candidate).culprits == ["2"]


def test_a_compiler_that_is_wrong_only_for_inference():
    def backend(graph, _):
        scale = 1.0 if torch.is_grad_enabled() else 1.01
        return lambda *args: [scale * output for output in graph(*args)]

    candidate = chain(Square()).eval()
    candidate[2].compile(backend=backend)
    diagnosis = diagnose(chain(Square()).eval(), candidate)
    assert diagnosis.culprits == ["2"] and "right when run eagerly" in str(diagnosis)


@PRECISIONS
def test_state_that_both_sides_keep_is_sound(options):
    model = chain(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)))
    assert diagnose(model, copy.deepcopy(model), **options).ok


def test_a_real_step_that_raises_is_a_fault():
    def make(inplace):
        block = nn.Sequential(nn.Sigmoid())
        block.forward = lambda x: block[0](x).mul_(2) if inplace else block[0](x) * 2
        return chain(block)

    diagnosis = diagnose(make(False), make(True))
    assert not diagnosis.ok and "inplace operation" in str(diagnosis)


def test_flipped_relus_of_another_kernel_are_no_alarm():
    torch.manual_seed(0)
    model, images = SUBJECTS["resnet"]()
    candidate = copy.deepcopy(model).to(memory_format=torch.channels_last)
    diagnosis = torchrig.compare(model, candidate, images)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weight, choice = self.router(x).softmax(-1).max(-1)
        for number, expert in enumerate(self.experts):
            (rows,) = torch.where(choice == number)
            x = x.index_add(0, rows, expert(x[rows]) * weight[rows, None])
        return x


def test_flipped_routes_are_no_alarm():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), Mixture()), torch.randn(256, 8)
    diagnosis = torchrig.compare(model, None, x, dtype=torch.bfloat16)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)
    assert any("other inputs" in call.reason for call in diagnosis.calls)  # so a route did flip


class Logistic(nn.Module):
    def __init__(self, expanded):
        super().__init__()
        self.expanded = expanded

    def forward(self, x):
        return 3.9 * x - 3.9 * x * x if self.expanded else 3.9 * x * (1 - x)


def test_a_model_too_chaotic_to_judge_is_incomplete_and_has_no_culprit():
    def make(expanded):
        return chain(nn.Sigmoid(), *(Logistic(expanded) for _ in range(40)))

    diagnosis = torchrig.compare(make(False), make(True), batch())
    assert (
        diagnosis.ok and not diagnosis.complete and "ill-conditioned that" in diagnosis.skipped[0]
    )


def test_a_float32_pass_that_cannot_run_leaves_the_diagnosis_incomplete():
    def half_only(_, args):
        assert args[0].dtype == torch.bfloat16, "this kernel takes half precision"

    candidate = chain()
    candidate[2].register_forward_pre_hook(half_only)
    diagnosis = torchrig.compare(chain(), candidate, batch(), dtype=torch.bfloat16)
    assert diagnosis.ok and not diagnosis.complete
    assert str(diagnosis).startswith("Incomplete: There was no float32 pass")


def test_a_saved_reference_judges_the_whole_run_too(tmp_path):
    assert diagnose(chain(Kernel()), None, save=tmp_path / "saved").ok
    diagnosis = diagnose(chain(Kernel("input")), None, against=tmp_path / "saved")
    assert diagnosis.culprits == ["2"]
