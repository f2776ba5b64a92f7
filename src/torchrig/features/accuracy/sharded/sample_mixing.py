"""Finds out whether a sample's result depends on other samples, by changing those."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrig.checks import tensor_error
from torchrig.features.accuracy.judge.calibration import measure_gap
from torchrig.features.accuracy.peers import CannotCheck, PeerRanks
from torchrig.features.accuracy.record.run import Key, ModelSetup, map_inputs, named_inputs
from torchrig.features.accuracy.replay.case import Results
from torchrig.features.accuracy.replay.real_run import RealRun, RunMode
from torchrig.models.pytree import map_tensors
from torchrig.models.tensor_values import is_strided, whole
from torchrig.models.workload import default_loss


def depends_on_other_ranks(setup: ModelSetup, inputs: tuple[Any, Any], peers: PeerRanks) -> bool:
    """Whether a rank's outputs or buffers change when the other ranks' batches change.

    The model runs with each rank on its own batch, and again with all ranks on one rank's batch.
    That rank's input is the same both times, so any change comes from the other ranks. Tensor and
    expert parallelism exchange tensors as well, but leave the results as they are.
    """
    batches = peers.gather(map_inputs(lambda _, tensor: whole(tensor.detach()).cpu(), *inputs))
    has_changed = False
    with suppress(CannotCheck):
        on_own_batches = peers.attempt(partial(_forward, setup, inputs))
        # Try two ranks. A maximum over all ranks does not change for the rank that holds it.
        for rank in (0, len(batches) - 1):
            on_one_batch = peers.attempt(partial(_forward, setup, batches[rank]))
            if rank == peers.rank:
                has_changed = any(
                    measure_gap(key, on_one_batch.get(key), tensor.cpu(), torch.float32).is_fault
                    for key, tensor in on_own_batches.items()
                )
    return any(peers.gather(has_changed))


def batch_dependent_modules(setup: ModelSetup, inputs: tuple[Any, Any]) -> list[str]:
    """The modules whose own code mixes the samples of a batch, as BatchNorm does in training.

    The model runs on the batch, and again with as many other samples behind it. A model that does
    not take the longer batch shows nothing.
    """
    tensors = [tensor for tensor in named_inputs(*inputs).values() if is_strided(tensor)]
    samples = next((len(tensor) for tensor in tensors if tensor.ndim), 0)

    def add_samples(_: str, tensor: Tensor) -> Tensor:
        if not is_strided(tensor) or tensor.shape[:1] != (samples,):
            return tensor
        others = tensor[:1].expand_as(tensor)
        return torch.cat([tensor, others / 2 if tensor.is_floating_point() else others])

    watcher = _SampleWatcher(samples)
    arounds = {name: partial(watcher.run_module, name) for name in setup.model.modules}
    with suppress(Exception):
        _forward(setup, inputs, arounds)
        watcher.begin_longer_batch()
        _forward(setup, map_inputs(add_samples, *inputs), arounds)
    return list(watcher.dependent)


def _forward(
    setup: ModelSetup, inputs: tuple[Any, Any], arounds: Mapping[str, Any] | None = None
) -> Results:
    mode = RunMode(grad_enabled=False, keep_all=True)
    return RealRun(setup, inputs, default_loss, mode)(arounds=arounds).results


class _SampleWatcher:
    """Follows the first sample through two runs, and notes the modules that make it differ."""

    def __init__(self, samples: int) -> None:
        self.dependent: dict[str, None] = {}  # the modules' names, as an ordered set
        self._samples = samples
        self._call_counts = Counter[str]()
        self._first_rows: dict[tuple[Key, str], Tensor] = {}  # from the first run

    def begin_longer_batch(self) -> None:
        self._samples *= 2
        self._call_counts.clear()

    def run_module(self, name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module, and note it if the first sample's output differs but its inputs do not."""
        key = (name, self._call_counts[name])
        self._call_counts[name] += 1
        inputs = named_inputs(args, kwargs)
        inputs_differ = [self._differs(key, path, tensor) for path, tensor in inputs.items()]

        def restore(path: str, output: Tensor) -> Tensor:
            """Put the first run's values back, so that later modules are seen on their own."""
            if not self._differs(key, path, output) or any(inputs_differ):
                return output
            self.dependent[name] = None
            output = output.clone()
            output[0] = self._first_rows[key, path]
            return output

        return map_tensors(restore, forward(*args, **kwargs), "output")

    def _differs(self, key: Key, path: str, tensor: Tensor) -> bool:
        """Whether the tensor's first row differs from the first run's. The first run stores it."""
        has_samples = is_strided(tensor) and tensor.shape[:1] == (self._samples,)
        if not has_samples or not tensor.is_floating_point():
            return False
        earlier = self._first_rows.setdefault((key, path), tensor[0].clone())
        if earlier.shape != tensor[0].shape:
            return False
        error = tensor_error.relative_error(tensor[0].nan_to_num(), earlier.nan_to_num())
        return error > tensor_error.tolerance(tensor.dtype)
