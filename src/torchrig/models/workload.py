"""A workload is a model together with one batch and a loss. Every experiment trains one.

A workload also knows which dimension of each input follows the batch (see batch.py), so it can be
split into micro-batches or resized without knowing anything else about the model.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence

from torchrig.core.errors import RigError
from torchrig.models.batch import Batch, Inputs, candidate_dims, leaves, select, sizes_of
from torchrig.models.optimizers import OptimizerChoice
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.tensor_values import (
    dtype_name,
    elements,
    floating_dtypes,
    holds_integers,
    is_inexact,
    is_strided,
)

UNKNOWN_SAMPLES = "its inputs do not tell how many samples they hold. State that with `samples`"
CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


def default_loss(output: Any) -> Tensor:
    """Return a loss for a model that has none: a random projection of its floating outputs.

    The projection is seeded, and depends only on the outputs' shapes. A plain sum would not do,
    because it sends no gradient through a softmax or a normalisation.
    """
    tensors = [elements(t) for t in named_tensors(output).values() if is_inexact(t.dtype)]
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if any(tensor.requires_grad for tensor in tensors):
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
    if not tensors:
        raise RigError("The model's output holds no floating-point tensor. Give it a loss.")

    terms = []
    for index, tensor in enumerate(tensors):
        direction = _random_direction(tensor.shape, tensor.device, index)
        terms.append((tensor * direction).mean())
    return sum(terms[1:], start=terms[0])


def projection(output: Any, _: Any) -> Tensor:
    """The criterion of a model that has no loss. It ignores the targets."""
    return default_loss(output)


@lru_cache(maxsize=64)
def _random_direction(shape: torch.Size, device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed + 2718)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def forget_projections() -> None:
    """Clear the cached projections after a run on fake tensors, so that no real run gets one."""
    _random_direction.cache_clear()


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn a tensor, a tuple or a dict into positional and keyword arguments."""
    if hasattr(inputs, "keys"):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    return (inputs,), {}


def move(
    value: Any, device: Any = None, dtype: torch.dtype | None = None, *, copy: bool = False
) -> Any:
    """Move every tensor in `value`. Only floating ones take the dtype, so labels stay exact."""

    def move_leaf(path: str, leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):  # its own `to` keeps the sizes on the CPU
            return PackedSequence(move_leaf(path, leaf.data), *leaf[1:]).to(device)
        return leaf.to(device=device, dtype=dtype if leaf.is_floating_point() else None, copy=copy)

    return map_tensors(move_leaf, value, is_leaf=lambda _, leaf: isinstance(leaf, PackedSequence))


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory behind `tensors` on this rank, with shared storage counted once."""
    storages = {local_part(tensor).untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages)


@dataclass(frozen=True)
class Sizes:
    """The sizes that an experiment uses where its config gives none."""

    batch: int = 2
    pixels: int = 64  # for built-in image models; others keep the size they were made for
    tokens: int = 32
    classes: int = 10  # for built-in classifiers
    mlp_factor: int = 1  # the MLP's batch is this much larger, since its samples are so cheap
    resnet: str = "resnet18"  # the model that the name `resnet` stands for
    shards: int = 1  # the built-in transformer block gets a multiple of this many heads

    def with_divisible_batch(self, *counts: int) -> "Sizes":
        """Round the batch up so that it divides into any of `counts` equal parts.

        Each part gets at least two samples, which BatchNorm needs.
        """
        multiple = math.lcm(*counts)
        smallest_batch = max(self.batch, 2 * max(counts, default=1))
        return replace(self, batch=multiple * math.ceil(smallest_batch / multiple))


@dataclass(frozen=True)
class Workload:
    """A module, the inputs and targets of one batch, and the criterion that gives its loss.

    One forward pass is `work.loss(work.forward())`. The methods that return a workload share the
    module with this one, except for `copy`.
    """

    name: str
    module: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    targets: Tensor | None = None  # one per sample, split along with the inputs
    criterion: Callable[[Any, Any], Tensor] = projection
    weights: str = "random, from the seed"  # where the weights came from, for the report
    optimizer: OptimizerChoice = field(default_factory=OptimizerChoice)
    autocast: torch.dtype | None = None  # what a script trains under
    # The parts of a script's step that this workload lacks. Any of them makes a result incomplete.
    left_out: tuple[str, ...] = ()
    definition: str = ""  # what the config built it from, where its name does not say
    # The batch as it was when the model was loaded. `batch_description` gives the present one.
    described: Batch | None = None
    # The Dataset or DataLoader that the batch came from, and then any held-out one.
    data: tuple[Any, ...] = ()
    # This is set only for a *large* model, which is too large for one device and so has its weights
    # on the meta device. It is a smaller version of that model, which is checked in its place.
    smaller: "Workload | None" = None
    checked_with: str = ""  # the model arguments that build `smaller`

    @property
    def checked(self) -> "Workload":
        """The model that checks and trial runs use."""
        return self.smaller or self

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The input tensors by their paths, such as `input[0]`. The targets are not included."""
        return named_tensors(self.args, "input") | named_tensors(self.kwargs, "input")

    @property
    def inputs(self) -> Any:
        """The keyword arguments if there are any, and else the positional ones."""
        return self.kwargs or self.args

    @property
    def all_inputs(self) -> Inputs:
        """The positional arguments, the keyword arguments and the targets."""
        return self.args, self.kwargs, self.targets

    @cached_property
    def batch_description(self) -> Batch:
        """`described`, updated for the present inputs, which may have been cut since loading."""
        if self.described is None:  # nothing was found out at loading, so the shapes decide
            candidates = candidate_dims(self.all_inputs)
            if not candidates:
                return Batch(samples=None)
            return Batch(candidates[0].samples, candidates[0].dims)

        loaded = self.described
        present_inputs = leaves(self.all_inputs, lambda path, _: path in loaded.dims)
        dims = {path: dim for path, dim in loaded.dims.items() if path in present_inputs}
        if not dims or not loaded.samples:
            return replace(loaded, dims={})

        path, dim = next(iter(dims.items()))  # any batched input tells the number of samples
        samples = sizes_of(present_inputs[path])[dim]
        tokens = loaded.tokens
        if tokens:
            tokens = round(tokens * samples / loaded.samples)
        return replace(loaded, samples=samples, dims=dims, tokens=tokens)

    @property
    def samples(self) -> int | None:
        return self.batch_description.samples

    @property
    def tokens(self) -> int | None:
        return self.batch_description.tokens

    @property
    def batch(self) -> int:
        """The number of samples. Unlike `samples`, this raises where the number is unknown."""
        if self.samples is None:
            raise RigError(f"{self.name}: {UNKNOWN_SAMPLES}.")
        return self.samples

    @property
    def why_fixed(self) -> str | None:
        """The reason why the batch can be neither split nor resized, or None if it can be."""
        if self.batch_description.dims:
            return None
        if self.samples is None:
            return UNKNOWN_SAMPLES
        return (
            f"its {self.samples} samples cannot be told apart, since its inputs and targets do not "
            "all have a dimension of that size"
        )

    @property
    def sample_shapes(self) -> dict[str, list[int]]:
        """Each input tensor's shape, without the dimension that follows the batch."""
        dims = self.batch_description.dims
        return {
            path: [size for dim, size in enumerate(sizes_of(tensor)) if dim != dims.get(path)]
            for path, tensor in self.tensors.items()
        }

    @property
    def batch_bytes(self) -> int:
        """The memory of the inputs and targets. A slice counts only its own part of a storage."""
        total = 0
        used_by_storage = Counter[Any]()
        for tensor in named_tensors(self.all_inputs).values():
            if is_strided(tensor):
                local = local_part(tensor)
                used_by_storage[local.untyped_storage()] += local.nbytes
            else:
                total += elements(tensor).nbytes

        for storage, used_bytes in used_by_storage.items():
            total += min(used_bytes, storage.nbytes())  # views of one storage may overlap
        return total

    @property
    def held_bytes(self) -> int:
        """The memory of the weights, the buffers and the batch."""
        return storage_bytes([*self.module.parameters(), *self.module.buffers()]) + self.batch_bytes

    @property
    def token_ids(self) -> Tensor | None:
        """The input that holds the text, if its shape is (samples, tokens)."""
        path = self.batch_description.token_input or ""
        ids = self.tensors.get(path)
        is_matrix = ids is not None and is_strided(ids) and ids.ndim == 2
        is_batch_first = self.batch_description.dims.get(path) == 0
        return ids if is_matrix and is_batch_first else None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its first floating-point weight."""
        return next(iter(floating_dtypes(self.module.parameters())), torch.float32)

    @property
    def is_large(self) -> bool:
        """Whether it is built only in shards, and has a smaller model for its checks."""
        return self.smaller is not None

    @property
    def convolves(self) -> bool:
        return any(isinstance(part, CONVOLUTIONS) for part in self.module.modules())

    def forward(self) -> Any:
        return self.module(*self.args, **self.kwargs)

    def loss(self, output: Any) -> Tensor:
        return self.criterion(output, self.targets)

    def with_inputs(self, inputs: Inputs) -> "Workload":
        """Return this workload on other inputs, which have the same paths and batch dimensions."""
        args, kwargs, targets = inputs
        described = self.batch_description
        return replace(self, args=args, kwargs=kwargs, targets=targets, described=described)

    def using(self, module: nn.Module) -> "Workload":
        """Return this workload with another module, such as a wrapped or compiled one."""
        return replace(self, module=module)

    def copy(self, device: Any = None, dtype: torch.dtype | None = None) -> "Workload":
        """Return a deep copy of the module, with the same batch, on `device` and in `dtype`."""
        module = copy.deepcopy(self.module)
        if self.smaller:  # a large model's weights stay on the meta device until they are sharded
            for submodule in module.modules():
                for name, buffer in submodule.named_buffers(recurse=False):
                    setattr(submodule, name, move(buffer, device, dtype))
        else:
            with keeping_ties(module):
                module.to(device=device, dtype=dtype)

        args, kwargs, targets = move(self.all_inputs, device, dtype)
        return replace(self, module=module, args=args, kwargs=kwargs, targets=targets)

    def chunks(self, count: int) -> list["Workload"]:
        """Split the batch into `count` equal micro-batches."""
        if count == 1:
            return [replace(self)]
        size, remainder = divmod(self.batch, count)
        if remainder:
            raise RigError(
                f"{self.name}: a batch of {self.batch} does not divide into {count} equal parts, "
                f"and a mean of unequal parts would be wrong. Set `batch` to a multiple of {count}."
            )
        return [self._select(range(i * size, (i + 1) * size)) for i in range(count)]

    def resized(self, batch: int) -> "Workload":
        """Return a batch of another size. If there are too few samples, they are repeated."""
        if batch == self.batch:
            return self
        return self._select([index % self.batch for index in range(batch)])

    def few_samples(self) -> "Workload":
        """Return two samples for a cheap trial run, or the whole batch if it cannot be cut."""
        return self if self.why_fixed else self.resized(min(2, self.batch))

    def describe(self) -> dict[str, Any]:
        """Return the facts that the report's table of models shows."""
        shapes = [" x ".join(map(str, sizes_of(tensor))) for tensor in self.tensors.values()]
        parameters = list(self.module.parameters())
        batch = self.batch_description
        facts = {
            "model": self.name,
            "parameters": sum(p.numel() for p in parameters),
            "inputs": ", ".join(shapes),
            "batch": batch.text,
            "weights": self.weights,
        }
        if batch.tokens:
            facts["tokens"] = f"{batch.tokens:,}, {batch.token_source}"
        if self.definition:
            facts["definition"] = self.definition
        if self.smaller:
            facts["checked with"] = self.checked_with
        if self.optimizer != OptimizerChoice():
            facts["optimizer"] = str(self.optimizer)
        if self.autocast:
            facts["script's autocast"] = dtype_name(self.autocast)
        if not all(p.requires_grad for p in parameters):
            facts["trained"] = sum(p.numel() for p in parameters if p.requires_grad)
        return facts

    def batch_notes(self) -> list[str]:
        """Return the report's notes on what is unknown, assumed or unusual about the batch."""
        batch = self.batch_description
        notes = []

        is_batch_first = set(batch.dims.values()) == {0}
        has_shared_inputs = bool(self.tensors.keys() - batch.dims.keys())
        if batch.samples is None:
            notes.append(f"rows per sample are left out, since {UNKNOWN_SAMPLES}")
        elif has_shared_inputs or not is_batch_first:
            notes.append(f"its batch is taken to be {batch.text}")

        may_have_tokens = any(
            tensor.ndim > 1 and holds_integers(tensor) for tensor in self.tensors.values()
        )
        if batch.tokens is None and may_have_tokens:
            notes.append(
                "rows per token are left out, since no token embedding was seen to look up its "
                "integer inputs. If it has tokens, state them with `tokens_per_sample`"
            )
        return [f"{self.name}: {note}." for note in (*notes, *batch.notes)]

    def _select(self, samples: Sequence[int]) -> "Workload":
        if self.why_fixed:
            raise RigError(f"{self.name} cannot take another batch: {self.why_fixed}.")
        return self.with_inputs(select(self.all_inputs, self.batch_description.dims, samples))


@contextmanager
def keeping_ties(module: nn.Module) -> Iterator[None]:
    """On leaving this context, tie again the weights that were tied on entering it.

    Moving a module to or from XLA or the meta device unties its weights.
    """
    first_name_by_id = {id(weight): name for name, weight in module.named_parameters()}
    first_names = {
        name: first_name_by_id[id(weight)]
        for name, weight in module.named_parameters(remove_duplicate=False)
    }
    yield
    for name, first_name in first_names.items():
        shared_weight = module.get_parameter(first_name)
        if module.get_parameter(name) is not shared_weight:
            module_name, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(module_name), attribute, shared_weight)


def wildcard_indices(name: str) -> str:
    """Replace the indices in a name with `*`, so that `blocks.3.mlp` becomes `blocks.*.mlp`.

    The result is the same in a small and a large version of a model.
    """
    return ".".join("*" if part.isdigit() else part for part in name.split("."))


def classifier(module: nn.Module, inputs: Tensor, classes: int) -> Workload:
    """Return a workload with random labels and a cross-entropy loss."""
    labels = torch.randint(classes, (len(inputs),))
    return Workload("", module, (inputs,), targets=labels, criterion=F.cross_entropy)


def freeze_unused(work: Workload, device: torch.device, keep: Container[str] = ()) -> list[str]:
    """Freeze the parameters that get no gradient, which DDP would wait for. Return their names.

    The parameters named in `keep` are never frozen.
    """
    trained = [name for name in _trained_names(work.module) if name not in keep]
    if work.smaller:
        # A large model cannot run yet, so the smaller one is tried. A kind of weight, such as
        # `blocks.*.bias`, is unused if the smaller one uses it in none of its layers.
        frozen_names = freeze_unused(work.smaller, device, keep)
        frozen_kinds = {wildcard_indices(name) for name in frozen_names}
        used_kinds = {wildcard_indices(name) for name in _trained_names(work.smaller.module)}
        unused_kinds = frozen_kinds - used_kinds
        unused = [name for name in trained if wildcard_indices(name) in unused_kinds]
    else:
        trial = work.copy(device)  # the whole batch, since a sample may have an expert to itself
        trial.loss(trial.forward()).backward()
        unused = [name for name in trained if trial.module.get_parameter(name).grad is None]

    for name in unused:
        work.module.get_parameter(name).requires_grad_(False)
    return unused


def _trained_names(module: nn.Module) -> list[str]:
    return [name for name, weight in module.named_parameters() if weight.requires_grad]


def train_without_dropout(module: nn.Module) -> nn.Module:
    """Turn dropout off and leave batch statistics on.

    Two ways of splitting a batch never draw the same dropout masks, so they could not be compared.
    """
    module.eval()
    for submodule in module.modules():
        config: Any = getattr(submodule, "config", None)
        if getattr(config, "use_cache", False):
            config.use_cache = False  # as transformers' Trainer does

        if hasattr(submodule, "track_running_stats"):  # every kind of BatchNorm and InstanceNorm
            submodule.train()
        elif isinstance(submodule, nn.RNNBase):
            submodule.dropout = 0.0
            submodule.train()  # cuDNN has no backward for an RNN in eval mode
    return module


def batch_first(work: Workload, token_inputs: Sequence[str] = ()) -> Workload:
    """Declare that every input and target has the batch in dimension 0.

    This is for inputs that torchrig made itself. `token_inputs` are the paths of the token ids.
    """
    tensors = leaves(work.all_inputs)
    first_tensor = next(iter(tensors.values()))
    tokens = sum(tensors[path].numel() for path in token_inputs)
    batch = Batch(
        samples=len(first_tensor),
        dims=dict.fromkeys(tensors, 0),
        tokens=tokens or None,
        token_source=f"in {' and '.join(token_inputs)}",
        token_input=token_inputs[0] if token_inputs else None,
    )
    return replace(work, described=batch)
