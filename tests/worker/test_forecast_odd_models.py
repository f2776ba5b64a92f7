"""Models that one trace could misread. Each is set beside a plain twin, or a formula."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import torchrig
from torchrig.core.errors import RigError
from torchrig.models.flop_counter import count

WIDTH = 64


def block(hidden=WIDTH):
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


def forecast(model, sample=(WIDTH,), gpus=1, batch=8, **layout):
    inputs = torch.ones(2, *sample)
    return torchrig.forecast(
        model, inputs=inputs, gpu="h100-80gb", gpus=gpus, batch=batch, layouts=[layout]
    )


def weights(model):
    return sum(p.numel() for p in model.parameters())


class Running(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(block() for _ in range(4)), run

    def forward(self, x):
        return self.run(self.blocks, x)


def in_turn(blocks, x):
    for each in blocks:
        x = each(x)
    return x


@pytest.mark.parametrize("place", range(6))
def test_the_fullest_rank_is_found_wherever_the_large_block_is(place):
    model = nn.Sequential(*(block(8192 if at == place else WIDTH) for at in range(6)))
    (found,) = forecast(model, gpus=6, pp=6)
    assert found.memory.optimizer == 12 * weights(model[place])


def test_a_derived_size_is_not_taken_for_the_traces_batch():
    def padded(blocks, x):
        return in_turn(blocks, F.pad(x, (0, 0, 0, 3)))

    (derived,) = forecast(Running(padded), (50, WIDTH), micro_batch=8)
    assert derived.mfu * derived.step_s == pytest.approx(
        100 * 6 * 8 * 53 * 8 * WIDTH**2 / 989.4e12, rel=0.05
    )


def test_weights_that_the_trace_did_not_reach_keep_their_state_and_are_named():
    found = forecast(model := Running(lambda blocks, x: blocks[0](x)))
    assert found[0].memory.optimizer == 12 * weights(model)
    assert any("never reached 75%" in note for note in found.notes)


@pytest.mark.parametrize(
    "is_broken",
    [lambda x: not x.isfinite().all(), lambda x: not x.sum().isfinite(), lambda x: x.isnan().any()],
)
def test_a_check_for_nan_passes(is_broken):
    def guarded(blocks, x):
        assert not is_broken(x)
        return in_turn(blocks, x)

    assert forecast(Running(guarded))[0].mfu > 0


@pytest.mark.parametrize(("imported", "value_width"), [(True, WIDTH), (False, WIDTH // 2)])
@pytest.mark.slow
def test_attention_is_fused_however_it_is_called(imported, value_width):
    def attend(blocks, x):
        q = in_turn(blocks, x)[:, None]
        call = scaled_dot_product_attention if imported else F.scaled_dot_product_attention
        return call(q, q, q[..., :value_width], dropout_p=0.1)

    (found,) = forecast(Running(attend), (8192, WIDTH))
    assert found.memory.activations < 2 * 8192**2  # one matrix of scores


def test_frozen_blocks_are_sharded_and_cut_too():
    model = nn.Sequential(*(block() for _ in range(16)))
    model[:-1].requires_grad_(False)
    assert forecast(model, gpus=8, sharding="fsdp")[0].memory.weights < 2 * weights(model) / 3
    equal = forecast(model, gpus=4, pp=4, balance="blocks")[0]
    assert equal.memory.weights == 2 * weights(model) / 4
    assert forecast(model, gpus=4, pp=4)[0].stage_blocks[-1] < 4  # only it has a backward pass


@pytest.mark.parametrize("reentrant", [False, True])
def test_mfu_leaves_out_a_models_own_recomputation(reentrant):
    def recomputed(blocks, x):
        return checkpoint(in_turn, blocks[1:], blocks[0](x), use_reentrant=reentrant)

    (plain,), (own,) = forecast(Running(in_turn)), forecast(Running(recomputed))
    assert own.step_s > plain.step_s
    assert own.mfu * own.step_s == pytest.approx(plain.mfu * plain.step_s)


def test_mfu_counts_a_gradient_penalty_as_the_counter_does():
    def penalty(blocks, x):
        x = blocks[0](x)
        return torch.autograd.grad(in_turn(blocks[1:], x).sum(), x, create_graph=True)[0].square()

    model = Running(penalty)
    (found,) = forecast(model, micro_batch=8)
    real = count(lambda: model(torch.ones(8, WIDTH)).sum().backward())
    assert real.model == real.executed
    assert found.mfu * found.step_s == pytest.approx(100 * real.model / 989.4e12, rel=0.01)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_matmul_casts_a_float32_operand_down_as_autocast_does(reentrant):
    def run(cast, blocks, x):
        def rest(x):
            padded = F.pad(x, (0, 0, 1, 1), mode="reflect")  # which the CPU's autocast would widen
            y = in_turn(blocks[1:], cast(padded.float()))
            q = cast(y.float())[:, None]
            return F.scaled_dot_product_attention(q, q, y[:, None])

        x = blocks[0](x)
        return rest(x) if reentrant is None else checkpoint(rest, x, use_reentrant=reentrant)

    wide, narrow = (
        forecast(Running(partial(run, cast)), (512, WIDTH), micro_batch=8)[0]
        for cast in (lambda x: x, lambda x: x.bfloat16())
    )
    assert wide.peak_bytes == pytest.approx(narrow.peak_bytes, rel=0.1)
    assert wide.step_s == pytest.approx(narrow.step_s, rel=0.05)


def test_a_matmul_stays_float32_where_the_model_turns_autocast_off():
    def scores(enabled, blocks, x):
        x = in_turn(blocks, x).float()
        with torch.autocast("cpu", enabled=enabled):
            return (x @ x.mT).sin().sum(-1)

    on, off = (forecast(Running(partial(scores, e)), (8192, WIDTH))[0] for e in (True, False))
    assert off.memory.activations == pytest.approx(2 * on.memory.activations, rel=0.05)


def test_layouts_may_come_from_a_generator():
    layouts = ({"micro_batch": size} for size in (1, 2))
    given = {"inputs": torch.ones(2, WIDTH), "gpu": "h200", "gpus": 1, "batch": 2}
    found = torchrig.forecast(block(), **given, layouts=layouts)
    assert [each.layout["micro_batch"] for each in found] == [1, 2]


def test_recurrent_layers_are_named_and_the_title_shows_a_sample():
    found = forecast(nn.GRU(WIDTH, WIDTH, batch_first=True), (3, WIDTH))
    assert "Recurrent layers" in str(found) and "samples of 3x64" in str(found)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"plan": {"0": "diag", "2": "row"}}, "`column` or `row`, not 'diag'"),
        ({"plan": {"0": "column"}}, "needs a row layer"),
        ({"gpu": "h100"}, "Did you mean 'h100-80gb'"),
        ({"node_gbps": "800"}, "must be a number"),
        ({"layouts": 5}, "A layout is a mapping"),
        ({"model_args": {"layers": 2}}, "takes no `model_args`"),
        ({"model": "gpt"}, "`inputs` go with a module"),
        ({"model": None}, "not None"),
    ],
)
def test_arguments_that_would_be_misread_are_refused(changes, said):
    given = {"model": block(), "inputs": torch.ones(2, WIDTH), "gpu": "h200", "gpus": 2, "batch": 2}
    with pytest.raises(RigError, match=said):
        torchrig.forecast(**given | changes)
