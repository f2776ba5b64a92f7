"""nn.DataParallel runs only on a batch that it would cut into its samples."""

import pytest
import torch
from torch import nn

from torchrig.features.parallel.data.nn_data_parallel import can_scatter
from torchrig.models.batch import Batch
from torchrig.models.workload import Workload

X = torch.zeros(4, 6)


@pytest.mark.parametrize(
    ("args", "dims", "expected"),
    [
        ((X,), {"input[0]": 0}, True),
        ((X.T,), {"input[0]": 1}, False),
        ((X, torch.ones(6, 6)), {"input[0]": 0}, False),
        ((list(X),), {"input[0]": 0}, False),
    ],
    ids=["batch first", "sequence first", "shared mask", "list of samples"],
)
def test_every_tensor_must_have_the_batch_first(args, dims, expected):
    batch = Batch(4, dims | {"targets": 0})
    work = Workload("m", nn.Identity(), args, targets=torch.zeros(4), described=batch)
    assert can_scatter(work) == expected
