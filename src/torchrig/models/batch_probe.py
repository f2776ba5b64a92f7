"""Describes a user's batch by running the model on two of its samples.

Shapes alone cannot tell [batch, tokens] from [tokens, batch], nor 8 images from 3 channels. So two
samples are cut out along each candidate dimension. It is the batch dimension if the model runs on
them, and replacing the first does not change the second's output. Such a candidate is *confirmed*.
A candidate is *mixing* if the model runs on the two samples, but they affect each other.

The same runs count the tokens, which are the indices that the model looks up in its embeddings.
"""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrig.hardware import devices
from torchrig.models import batch as batches
from torchrig.models.batch import Batch, Candidate, Inputs
from torchrig.models.functional_module import FunctionalModule
from torchrig.models.pytree import named_tensors
from torchrig.models.tensor_values import is_strided
from torchrig.models.workload import CONVOLUTIONS, Workload, move
from torchrig.torch_internals.dynamo import without_compiling

# A model with fewer parameters than this is tried on the CPU first. A wrong candidate may cause a
# bad index, which on a GPU would end the CUDA context.
_LARGEST_ON_CPU = 2**28
# The names of embeddings that look up something other than tokens.
_NOT_TOKENS = re.compile(r"(^|_)(position(s|al)?|pos|wpe|types?|segments?|relative|bias)($|_)")


@dataclass(frozen=True)
class ProbeDevice:
    """The device for the trial forward passes. The forecast gives one that uses fake tensors."""

    convert: Callable[[Any], Any]  # copies a weight, or all the inputs, to this device
    context: Callable[[], AbstractContextManager[Any]] = nullcontext
    has_values: bool = True  # False for fake tensors, whose outputs cannot be compared


class Lookup(NamedTuple):
    """One call of an embedding."""

    name: str
    embedding: nn.Embedding
    indices: Tensor


@dataclass
class ForwardRun:
    """What one forward pass showed about its batch."""

    inputs: Inputs
    is_whole: bool = False  # it ran on the whole batch, and not on two samples
    # The largest floating tensor from the last module that returned one with several elements.
    output: Tensor | None = None
    lookups: list[Lookup] = field(default_factory=list)
    # The (batch, length) of each sequence that an RNN or an attention module was given.
    sequences: list[tuple[int, int]] = field(default_factory=list)
    # Whether each linear layer, convolution, RNN or attention module was given a batch dimension.
    layers_got_batch: set[bool] = field(default_factory=set)

    @property
    def is_unbatched(self) -> bool:
        """Whether it ran on bare samples, whose first dimension holds features or channels."""
        return self.layers_got_batch == {False}

    def note(self, name: str, module: nn.Module, first_input: Any) -> None:
        """Keep what one call of a module tells about the batch."""
        if not isinstance(first_input, Tensor):
            return
        if isinstance(module, nn.Embedding):
            self.lookups.append(Lookup(name, module, first_input))
        sample_dims = _dims_of_one_sample(module)
        if sample_dims:
            self.layers_got_batch.add(first_input.ndim > sample_dims)
        is_sequence_model = isinstance(module, nn.RNNBase | nn.MultiheadAttention)
        if is_sequence_model and is_strided(first_input) and first_input.ndim == 3:
            rows, columns, _ = first_input.shape
            self.sequences.append((rows, columns) if module.batch_first else (columns, rows))


def _dims_of_one_sample(module: nn.Module) -> int | None:
    """Return the dimensions of an unbatched input, for those of torch's layers that take one."""
    if isinstance(module, nn.Linear | nn.RNNCellBase):
        return 1
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        return 2
    if isinstance(module, CONVOLUTIONS):
        return 1 + len(module.kernel_size)
    return None


def with_inferred_batch(
    work: Workload, samples: int | None = None, fake_device: ProbeDevice | None = None
) -> Workload:
    """Return `work` with its batch described. `samples` is the number that the config states.

    A model with no weights is tried on `fake_device`. If the model runs nowhere, shapes decide.
    """
    candidates = batches.candidate_dims(work.all_inputs)
    if samples is not None:
        candidates = [candidate for candidate in candidates if candidate.samples == samples]
    # A batch can be cut only along with its targets, so prefer the candidates that allow that.
    if any(candidate.has_targets for candidate in candidates):
        candidates = [candidate for candidate in candidates if candidate.has_targets]

    for device in _probe_devices(work, fake_device):
        batch = _probe_batch(work, candidates, samples, device)
        if batch is not None:
            break
    else:
        batch = _guess_batch(work, candidates, samples, "a trial forward pass was not possible")

    notes = work.batch_description.notes + batch.notes
    return replace(work, described=replace(batch, notes=notes))


def with_stated_tokens(work: Workload, tokens_per_sample: float | None) -> Workload:
    """Return `work` with the config's count of tokens, if there is one, in place of ours."""
    if not tokens_per_sample:
        return work
    batch = replace(
        work.batch_description,
        tokens=round(tokens_per_sample * work.batch),
        token_source="as `tokens_per_sample` states",
    )
    return replace(work, described=batch)


def _probe_devices(work: Workload, fake_device: ProbeDevice | None) -> Iterator[ProbeDevice]:
    """Yield the devices on which to try the model, the safest first."""
    weights = list(work.module.parameters())
    if any(nn.parameter.is_lazy(weight) for weight in weights):
        return  # a trial runs on copies of the weights, and a lazy weight has nothing to copy yet
    if any(weight.is_meta for weight in weights):
        if fake_device is not None:
            yield fake_device
        return

    device_type = devices.default_type()
    has_accelerator = device_type not in ("cpu", "xla")
    is_half_precision = work.dtype.itemsize <= 2
    is_small = sum(weight.numel() for weight in weights) < _LARGEST_ON_CPU
    if not has_accelerator or (is_small and not is_half_precision):
        yield ProbeDevice(partial(move, device="cpu", copy=True))
    if has_accelerator:  # also for a model whose kernels have no CPU form
        yield ProbeDevice(partial(move, device=device_type, copy=True))


def _probe_batch(
    work: Workload, candidates: list[Candidate], stated_samples: int | None, device: ProbeDevice
) -> Batch | None:
    """Describe the batch from runs on `device`. Return None if the model cannot run there."""
    confirmed, mixing = _try_candidates(work, candidates, device)
    chosen = None  # it also stays None if several are confirmed, since the batch is then ambiguous
    run = None
    if len(confirmed) == 1:
        chosen, run = confirmed[0]

    # The tokens are counted on two samples only if those stand for all the others.
    if chosen is None or run is None or _may_be_ragged(chosen, run):
        run = _run_forward(work, work.all_inputs, device)
        if run is None:
            return None
        run.is_whole = True

    # Layers that got no batch dimension show that the input is no batch. The exception is a list of
    # samples, which the model may run one by one.
    is_list = chosen is not None and chosen.is_list
    if run.is_unbatched and not is_list:
        batch = Batch(stated_samples)
    elif confirmed:
        batch = _batch_from(work, chosen, stated_samples)
    elif mixing:
        batch = _guess_batch(work, mixing, stated_samples, "its samples affect each other")
    else:
        batch = _guess_batch(work, candidates, stated_samples, "it does not run on two samples")
    return _add_tokens(batch, work, run, is_list=is_list)


def _try_candidates(
    work: Workload, candidates: list[Candidate], device: ProbeDevice
) -> tuple[list[tuple[Candidate, ForwardRun]], list[Candidate]]:
    """Run the model on the first and last sample of each candidate that could still be chosen.

    Return the confirmed candidates with their runs, and the candidates on which the model ran but
    whose samples affected each other.
    """
    confirmed: list[tuple[Candidate, ForwardRun]] = []
    mixing: list[Candidate] = []
    for candidate in candidates:
        # The likeliest candidates come first, so an earlier result can rule this one out.
        if confirmed:
            best, _ = confirmed[0]
            if not _is_rival(candidate, best):
                continue
        if mixing and candidate.unexplained > mixing[0].unexplained:
            continue

        first_and_last = sorted({0, candidate.samples - 1})
        inputs = batches.select(work.all_inputs, candidate.dims, first_and_last)
        run = _run_forward(work, inputs, device)
        if run is None:
            continue
        if candidate.samples == 1 or _keeps_samples_apart(work, candidate, run, device):
            confirmed.append((candidate, run))
        else:
            mixing.append(candidate)
    return confirmed, mixing


def _guess_batch(
    work: Workload, candidates: list[Candidate], stated_samples: int | None, cause: str
) -> Batch:
    """Take the likeliest candidate, which no run has confirmed, and add a note that says why."""
    if not candidates:
        return Batch(stated_samples)
    likeliest = candidates[0]
    if stated_samples:
        return _batch_from(work, likeliest, stated_samples)

    # One vector may hold one sample's features, and an adjacency matrix belongs to one graph.
    shapes = [batches.sizes_of(tensor) for tensor in work.tensors.values()]
    is_one_vector = shapes == [(likeliest.samples,)]
    has_adjacency = len(shapes) > 1 and (likeliest.samples, likeliest.samples) in shapes
    if is_one_vector or has_adjacency:
        return Batch(samples=None)

    batch = _batch_from(work, likeliest, stated_samples=None)
    note = (
        f"{cause}, so its batch is taken from the shapes alone: {batch.text}. If that is wrong, "
        "state `samples`"
    )
    return replace(batch, notes=(note,))


def _batch_from(work: Workload, candidate: Candidate | None, stated_samples: int | None) -> Batch:
    """Turn a candidate into a description, and leave out whatever would be wrong in it."""
    if candidate is None:
        return Batch(stated_samples)
    if candidate.samples == 1 and not stated_samples and _positions_restart(work):
        return Batch(stated_samples)  # the one row packs an unknown number of documents

    has_target_tensors = any(target.ndim for target in named_tensors(work.targets).values())
    if has_target_tensors and not candidate.has_targets:
        return Batch(candidate.samples)  # the targets cannot be cut, so neither can the batch
    return Batch(candidate.samples, candidate.dims)


def _is_rival(candidate: Candidate, best: Candidate) -> bool:
    """Say whether `candidate` could make `best` ambiguous.

    That happens with a list of tensors, whose items may be samples or may be whole batches.
    """
    is_as_likely = (candidate.dim, candidate.unexplained) == (best.dim, best.unexplained)
    return is_as_likely and candidate.is_list != best.is_list and candidate.samples != best.samples


def _positions_restart(work: Workload) -> bool:
    """Say whether position ids restart, as they do where documents are packed into one row."""
    for path, tensor in work.tensors.items():
        if "position" in path and not tensor.is_meta and int((tensor == 0).sum()) > 1:
            return True
    return False


def _keeps_samples_apart(
    work: Workload, candidate: Candidate, run: ForwardRun, device: ProbeDevice
) -> bool:
    """Say whether the second sample's output stays the same when the first sample is replaced.

    `run` was made on the candidate's first and last sample. Where there are no outputs to compare,
    the answer is True.
    """
    if any(length == 2 and batch != 2 for batch, length in run.sequences):
        return False  # an RNN or attention module saw that the sequence was cut, not the batch
    if not device.has_values or run.output is None:
        return True

    last = candidate.samples - 1
    last_sample_twice = batches.select(work.all_inputs, candidate.dims, [last, last])
    second_run = _run_forward(work, last_sample_twice, device)
    if second_run is None:
        return False
    if second_run.output is None or second_run.output.shape != run.output.shape:
        return True  # the outputs cannot be compared
    return _agree_on_second_sample(run.output, second_run.output)


def _agree_on_second_sample(output: Tensor, other_output: Tensor) -> bool:
    """Say whether two outputs agree on any half of their elements that may be the second sample.

    The output's batch dimension is unknown, and may have been flattened with another one. So the
    second sample is the second half, or every other element, along some dimension.
    """
    is_close = torch.isclose(output, other_output, rtol=1e-4, atol=1e-6, equal_nan=True)
    if is_close.all():
        return True
    for dim, size in enumerate(is_close.shape):
        if size % 2 == 0:
            along_dim = is_close.movedim(dim, 0)
            if along_dim[size // 2 :].all() or along_dim[1::2].all():
                return True
    return False


def _run_forward(work: Workload, inputs: Inputs, device: ProbeDevice) -> ForwardRun | None:
    """Run one forward pass in eval mode, and leave the module as it was. None means it raised."""
    model = FunctionalModule(work.module)
    run = ForwardRun(device.convert(inputs))

    def observe_call(name: str, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        first_input = next(iter((*args, *kwargs.values())), None)
        run.note(name, model.modules[name], first_input)
        output = call(*args, **kwargs)
        activations = [
            tensor
            for tensor in named_tensors(output).values()
            if is_strided(tensor) and tensor.numel() > 1 and tensor.is_floating_point()
        ]
        if activations:
            run.output = max(reversed(activations), key=Tensor.numel)  # the last of the largest
        return output

    with (
        model.with_tensor_copies("", lambda _, tensor: device.convert(tensor), lazily=False),
        model.intercepted({name: partial(observe_call, name) for name in model.modules}),
        torch.random.fork_rng(devices=[]),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # they are about this trial, and not the user's run
        torch.default_generator.manual_seed(0)
        args, kwargs, _ = run.inputs
        with without_compiling():  # a compiled model would recompile for this size
            try:
                with device.context():
                    work.module.eval()(*args, **kwargs)
            except Exception:  # a wrong candidate fails in whatever way the model's code does
                return None
    return run


def _may_be_ragged(candidate: Candidate, run: ForwardRun) -> bool:
    """Say whether the samples may have different numbers of tokens."""
    if candidate.is_list and run.lookups:
        return True
    lookups = token_lookups(run, samples=2)
    return any(lookup.indices.ndim < 2 or not is_strided(lookup.indices) for lookup in lookups)


def _add_tokens(batch: Batch, work: Workload, run: ForwardRun, *, is_list: bool) -> Batch:
    """Return `batch` with the tokens that `run` looked up, scaled to all of the samples."""
    if batches.is_graph(work.all_inputs):
        return batch
    samples_in_run = batch.samples if run.is_whole else min(2, batch.samples or 2)
    lookups = token_lookups(run, samples=None if is_list else samples_in_run)
    if not lookups:
        return batch

    tokens = sum(lookup.indices.numel() for lookup in lookups)
    if batch.samples and samples_in_run:
        tokens = tokens * batch.samples // samples_in_run

    args, kwargs, _ = run.inputs
    inputs = named_tensors(args, "input") | named_tensors(kwargs, "input")
    token_paths = [path for path in inputs if _is_same_memory(inputs[path], lookups[0].indices)]
    embedding_names = dict.fromkeys(lookup.name for lookup in lookups)
    return replace(
        batch,
        tokens=tokens,
        token_source=f"looked up by {', '.join(embedding_names)}",
        token_input=token_paths[0] if token_paths else None,
    )


def token_lookups(run: ForwardRun, samples: int | None) -> list[Lookup]:
    """Return the lookups whose indices are tokens. Indices that two embeddings share count once.

    `samples` is the number of samples in the run, if that is known.
    """
    lookups: list[Lookup] = []
    for lookup in run.lookups:
        is_repeat = any(_is_same_memory(lookup.indices, earlier.indices) for earlier in lookups)
        if not is_repeat and _looks_up_tokens(lookup, samples):
            lookups.append(lookup)
    return lookups


def _looks_up_tokens(lookup: Lookup, samples: int | None) -> bool:
    """Guess whether the indices are tokens, from the embedding's name and size and from them."""
    attribute_name = lookup.name.rpartition(".")[2]
    if _NOT_TOKENS.search(attribute_name) or lookup.embedding.num_embeddings <= 2:
        return False
    if not is_strided(lookup.indices):
        return True
    if lookup.indices.numel() in (1, samples):
        return False  # one index for each sample is a categorical feature or a label
    return not _are_positions_or_columns(lookup.indices)


def _are_positions_or_columns(indices: Tensor) -> bool:
    """Say whether `indices` are positions, or the columns of a table of categorical features.

    Positions mostly count up by one. A table gives each column a range of ids of its own.
    """
    if type(indices) is not Tensor:  # a fake tensor has no values
        return False
    rows = indices.reshape(-1, indices.shape[-1])
    if (rows == rows[:, :1]).all():  # each row is constant, so the sequence comes first
        rows = rows.T
    row_count, length = rows.shape
    if length < 2:
        return False

    if row_count > 1 and (rows.amin(0)[1:] > rows.amax(0)[:-1]).all():
        return True  # each column's ids lie above all those of the column before
    share_counting_up = float((rows.diff() == 1).float().mean())
    position_limit = length + 2  # positions need not start at 0
    return share_counting_up > 0.6 and int(rows.max()) < position_limit


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    """Say whether two tensors hold the same elements, as a tensor and a reshaped view of it do."""
    if not (is_strided(one) and is_strided(other)):
        return one is other
    return bool(
        one.numel() == other.numel()
        and one.untyped_storage() is other.untyped_storage()
        and one.storage_offset() == other.storage_offset()
    )
