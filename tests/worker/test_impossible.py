"""The alarm for an impossible number is for wrong numbers, and never for healthy work."""

import pytest
import torch
import torch.nn.functional as F

from torchrig.core import metrics
from torchrig.features.parallel import collectives
from torchrig.features.training.mfu import mark_peak
from torchrig.models import flop_counter

X = torch.ones(1, 2, 8, 8)
WORK = {
    "matmul": lambda: X @ X,
    "causal attention": lambda: F.scaled_dot_product_attention(X, X, X, is_causal=True),
    "padded convolution": lambda: F.conv2d(X[..., :1, :1], torch.ones(2, 2, 3, 3), padding=1),
}


@pytest.mark.parametrize(
    ("work", "peak", "percent", "is_impossible"),
    [
        ("matmul", {"peak": "datasheet bfloat16"}, 110, True),
        ("matmul", {"peak": "measured float32"}, 110, False),
        ("matmul", {"peak": "measured float32"}, 150, True),
        ("matmul", {"peak": "measured float32", "warnings": ["busy: others ran"]}, 300, False),
        ("causal attention", {"peak": "datasheet bfloat16"}, 190, False),
        ("causal attention", {"peak": "datasheet bfloat16"}, 210, True),
        ("padded convolution", {"peak": "stated float32"}, 800, False),
        ("padded convolution", {"peak": "stated float32"}, 1000, True),
    ],
)
def test_an_mfu_is_impossible_only_if_the_executed_work_is(work, peak, percent, is_impossible):
    mfu = {"metric": "mfu", "value": percent}
    mark_peak(mfu, peak, flop_counter.count(WORK[work]))
    assert bool(metrics.impossibility(mfu)) == is_impossible


def test_a_fit_has_no_negative_latency():
    assert collectives.fit([1, 2, 4], [3, 4, 6]) == pytest.approx((2, 1))
    latency, slope = collectives.fit([1, 2, 4], [1, 4, 16])
    assert latency == 0 and 1 < slope < 4
