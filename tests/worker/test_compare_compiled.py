import copy
import functools
import sys

import pytest
import torch
from torch import nn

import torchrig
from torchrig.features.accuracy.diagnosis import WITHIN


class Gate(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), Gate(), nn.Dropout(dropout))
        self.norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.norm(self.body(x) + x))


def loses_a_gradient(graph, _):
    for node in graph.graph.nodes:
        if node.target is torch.sigmoid:
            node.target = detached_sigmoid
    graph.recompile()
    return graph


def detached_sigmoid(x):
    return torch.sigmoid(x).detach()


def fuses_wrongly(graph, inputs):
    if any(node.target is nn.functional.linear for node in graph.graph.nodes):
        return loses_a_gradient(graph, inputs)
    return graph


def in_place(part):
    def apply(model, backend):
        model.get_submodule(part).compile(backend=backend)
        return model

    return apply


def as_function(model, backend):
    body = torch.compile(lambda x: model.body(x) + x, backend=backend)
    model.forward = lambda x: model.head(model.norm(body(x)))
    return model


def as_wrapped_part(model, backend):
    model.body[1] = torch.compile(model.body[1], backend=backend)
    return model


WAYS = {
    "wrapper": lambda model, backend: torch.compile(model, backend=backend, fullgraph=True),
    "in place": in_place(""),
    "a layer": in_place("body.1"),
    "a wrapped layer": as_wrapped_part,
    "a function over modules": as_function,
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch._dynamo.reset()


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("way", WAYS)
def test_a_compilers_fault_is_narrowed_to_its_layer(way, dropout):
    model, x = Net(dropout), torch.randn(16, 8)
    diagnosis = torchrig.compare(model, WAYS[way](copy.deepcopy(model), loses_a_gradient), x)
    assert diagnosis.culprits == ["body.1"] and diagnosis.complete, str(diagnosis)
    assert "in its compiled code" in str(diagnosis)
    assert max(row.relative for row in diagnosis.end_to_end) > 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "autocast"), [("aot_eager", torch.bfloat16), ("inductor", None)]
)
def test_a_healthy_compiled_model_with_dropout_is_sound(backend, autocast):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3))
    compiled = torch.compile(model, backend=backend)
    diagnosis = torchrig.compare(compiled, None, torch.randn(16, 8), autocast=autocast)
    assert diagnosis.ok and diagnosis.complete, str(diagnosis)
    assert [call.name for call in diagnosis.calls if call.verdict == WITHIN] == ["0", "1"]


def test_a_fault_that_needs_fusion_is_said_to():
    model = Net()
    diagnosis = torchrig.compare(
        model, torch.compile(model, backend=fuses_wrongly), torch.randn(16, 8)
    )
    assert diagnosis.culprits == ["body"]
    assert "only when they are fused" in str(diagnosis)


def test_code_that_was_compiled_before_is_what_is_judged():
    compilations = []

    def wrong_at_first(graph, inputs):
        compilations.append(graph)
        return loses_a_gradient(graph, inputs) if len(compilations) == 1 else graph

    model, x = Net().eval(), torch.randn(16, 8)
    candidate = in_place("body.1")(copy.deepcopy(model), wrong_at_first)
    candidate(x)
    assert torchrig.compare(model, candidate, x).culprits == ["body.1"]


def test_a_fault_of_the_code_is_not_put_down_to_the_compiler():
    model = Net()
    candidate = copy.deepcopy(model)
    candidate.norm.eps = 0.1
    diagnosis = torchrig.compare(
        model, torch.compile(candidate, backend="eager"), torch.randn(16, 8)
    )
    assert diagnosis.culprits == ["norm"]
    assert "compiled code" not in str(diagnosis)


def test_compiled_code_that_never_runs_is_not_checked():
    model = Net()
    candidate = copy.deepcopy(model)
    candidate.forward = torch.compiler.disable(candidate.forward)
    diagnosis = torchrig.compare(
        model, torch.compile(candidate, backend="eager"), torch.randn(16, 8)
    )
    assert diagnosis.ok and not diagnosis.complete
    assert str(diagnosis).startswith("Incomplete")
    assert "compiled code did not run" in diagnosis.missed[0].reason


def test_eager_models_leave_dynamo_alone(monkeypatch):
    def state():
        eval_frame = torch._dynamo.eval_frame
        return eval_frame._callback_from_stance, eval_frame._stance.stance

    model, before, seen = Net(0.3), state(), set()
    candidate = copy.deepcopy(model)
    candidate.norm.eps = 0.1
    monkeypatch.setattr(Gate, "forward", lambda _, x: seen.add(state()) or x.tanh())
    assert torchrig.compare(model, candidate, torch.randn(16, 8)).culprits == ["norm"]
    assert seen == {before}
    assert sys.getprofile() is None


class CompilesOnFirstCall(Gate):
    def __init__(self):
        super().__init__()
        self.compiled = functools.cache(
            lambda: torch.compile(lambda x: x * torch.sigmoid(x), backend=loses_a_gradient)
        )

    def forward(self, x):
        return self.compiled()(x)


@pytest.mark.parametrize("profiler", [None, lambda *_: None], ids=["alone", "under a profiler"])
def test_code_that_forward_compiles_is_found(profiler):
    model = nn.Sequential(nn.Linear(8, 8), Gate())
    candidate = nn.Sequential(model[0], CompilesOnFirstCall())
    sys.setprofile(profiler)
    try:
        diagnosis = torchrig.compare(model, candidate, torch.randn(16, 8))
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
    assert diagnosis.culprits == ["1"] and "in its compiled code" in str(diagnosis)


def test_a_reference_that_compiles_only_in_backward_runs_eagerly():
    graphs = []
    double = torch.compile(lambda g: 2 * g, backend=lambda graph, _: graphs.append(graph) or graph)

    class Double(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, gradient: double(gradient))

    model = nn.Sequential(nn.Linear(8, 8), Gate())
    model[1].forward = Double.apply
    diagnosis = torchrig.compare(model, None, torch.randn(16, 8))
    assert diagnosis.ok and diagnosis.complete and not graphs
