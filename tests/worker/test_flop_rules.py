"""The one FLOP rule, against counts made element by element, through each of its users."""

import pytest
import torch
from torch.nn import functional as F

from torchrig.core import flop_rules
from torchrig.features.profiler import profiler
from torchrig.models.flop_counter import count_flops

GROUPS, M, K, N = 8, 32, 16, 64


@pytest.mark.parametrize(
    ("left", "right", "multiply_adds"),
    [
        ((M, K), (GROUPS, K, N), M * K * N),
        ((GROUPS, M, K), (K, N), M * K * N),
        ((M, K), (K, N), M * K * N),
        ((GROUPS, M, K), (GROUPS, K, N), GROUPS * M * K * N),
    ],
    ids=["ragged rows", "ragged columns", "ragged depth", "equal groups"],
)
def test_a_grouped_matmul_counts_each_group_once(left, right, multiply_adds):
    assert flop_rules.flops("aten::_grouped_mm", [left, right], []) == 2 * multiply_adds
    a, b = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in (left, right))
    ends = torch.empty(GROUPS, dtype=torch.int32, device="meta") if 2 in (a.ndim, b.ndim) else None
    assert count_flops(lambda: torch.ops.aten._grouped_mm(a, b, ends)) == 2 * multiply_adds


@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (100, 300), (300, 100)])
@pytest.mark.parametrize("kernel", ["flash_attention_for_cpu", "flash_attention"])
def test_executed_attention_is_the_scores_that_the_mask_keeps(kernel, queries, keys):
    operator = f"aten::_scaled_dot_product_{kernel}"
    shapes = [(2, 3, queries, 8), (2, 3, keys, 8), (2, 3, keys, 8)]
    diagonal = keys - queries if kernel == "flash_attention" else 0
    kept = int(torch.ones(queries, keys).tril(diagonal).sum())
    per_score, causal = 2 * 3 * 2 * (8 + 8), [None, None, None, 0.0, True]
    executed = flop_rules.flops(operator, shapes, causal, executed=True)
    assert executed == pytest.approx(per_score * kept, rel=0.011)
    assert flop_rules.flops(operator, shapes, causal) == per_score * queries * keys
    assert flop_rules.flops(operator, shapes, [], executed=True) == per_score * queries * keys


def test_the_profiler_and_the_counter_agree_and_the_rate_leaves_masked_scores_out(tmp_path):
    x = torch.randn(2, 3, 32, 8, requires_grad=True)
    conv = torch.nn.ConvTranspose2d(3, 6, 3, stride=2, groups=3)

    def step():
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        (conv(attended).flatten(0, 2) @ torch.ones(17)).sum().backward()

    cpu = torch.device("cpu")
    events = profiler.Events(profiler.trace(step, cpu, tmp_path / "t.json.gz", 1), cpu, 1)
    full = {kind: steps[0][0] for kind, steps in events.work().items()}
    assert full == {
        "attention": 3 * 2 * (2 * 3) * 32 * 32 * (8 + 8),
        "convolution": 3 * 2 * x.numel() * 2 * 9,
        "matmul": 2 * (2 * 6 * 65) * 17,
    }
    assert count_flops(step) == sum(full.values())
    assert events.work(executed=True)["attention"][0][0] == full["attention"] // 2
