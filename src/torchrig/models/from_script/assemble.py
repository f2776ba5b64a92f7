"""Runs inside the script: turns the recorded calls into a module, a batch and a criterion.

The calls are cut in two. The *body* is each call that uses a weight, with all that leads to it, and
becomes the module. The other calls become the criterion. If the body is a single call of one of
the script's modules, that module is taken as it is.

recorder.py makes the records: a `Value` for each tensor, and a `RecordedCall` for each call. A
*slot* is the number that stands for a tensor. tape.py has the classes that make the calls again.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchrig.models.from_script.first_step import FirstStep, Loss
from torchrig.models.from_script.recorder import RecordedCall, Value, batch_sizes_of, calls_behind
from torchrig.models.from_script.tape import Call, LossTape, Slot, Tape, Values, WholeStep
from torchrig.models.pytree import map_tensors, named_tensors
from torchrig.models.training import autocast_to
from torchrig.models.user_models import forward_signature
from torchrig.models.workload import projection

_RESHAPES = (Tensor.view, Tensor.reshape, torch.reshape)
_REPLAY_TOLERANCE = 0.02  # half precision rounds differently once a division is undone


class NotReplayable(Exception):
    """The recorded calls do not give the script's loss."""


@dataclass
class Model:
    """The parts of a workload. hand_over.py saves these fields, and load.py reads them by name."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: torch.dtype | None
    criterion: Callable[[Any, Any], Tensor] = projection
    targets: Any = None
    is_divisible: bool = True  # the criterion also takes a part of the batch


@dataclass
class _Data:
    """The tensors that some calls take and that none of them makes, other than weights.

    Those that have a part for each sample are the batch, and the rest are constants.
    """

    batch: list[Tensor] = field(default_factory=list)
    # For each tensor of `batch`, its slot and how many leading dimensions the script had flattened.
    batch_slots: list[tuple[int, int]] = field(default_factory=list)
    constants: Values = field(default_factory=dict)


def with_scripts_loss(step: FirstStep) -> Model:
    """Return the step's model, with the sum of its losses as the criterion.

    Raise NotReplayable if the recorded calls do not reproduce those losses.
    """
    for loss in step.losses:
        loss.undo_accumulation()
    calls = _in_order(call for loss in step.losses for call in loss.calls)
    loss_values = [loss.value for loss in step.losses]
    if any(value.has_unseen_gradient for value in (*loss_values, *_inputs_of(calls))):
        raise NotReplayable("it passes through compiled code that torch cannot follow")

    assembler = _Assembler(step, calls)
    if not assembler.body:
        raise NotReplayable("it depends on no weight")
    loss_calls = [call for call in calls if call not in assembler.body]
    output_slots = assembler.slots_from_body([*_inputs_of(loss_calls), *loss_values])
    recorded_outputs = _check_replay([*assembler.body, *loss_calls], step.losses, output_slots)

    model, output_paths = assembler.build_model(output_slots)
    targets = assembler.data_of(loss_calls, given=set(output_slots))
    if len(targets.batch) == 1:
        model.targets = targets.batch[0]
    else:
        model.targets = tuple(targets.batch) or None
    model.criterion = LossTape(
        Tape([assembler.to_tape_call(call) for call in loss_calls], targets.batch_slots),
        outputs=dict(zip(output_paths, output_slots, strict=True)),
        constants=targets.constants,
        losses=[value.slot for value in loss_values],
    )
    model.is_divisible = _is_divisible(model.criterion, recorded_outputs, model.targets)
    return model


def with_projection(step: FirstStep) -> Model:
    """Return a model that makes each module's first call, for a loss that cannot be replayed.

    Its criterion is the default one, a random projection of the outputs.
    """
    module_calls = list(step.first_calls.values())
    assembler = _Assembler(step, _with_their_sources(module_calls))
    output_slots = [slot for call in module_calls for slot in call.results.values()]
    model, _ = assembler.build_model(output_slots)
    return model


class _Assembler:
    """Knows which of a step's calls are its body, and which of its tensors follow the batch."""

    def __init__(self, step: FirstStep, calls: list[RecordedCall]) -> None:
        self._step = step
        self.body = _with_their_sources(filter(self._needs_model, calls))
        self._autocast = next((call.autocast for call in self.body if call.autocast), None)
        self._module_names: dict[nn.Module, str] = {}  # within the WholeStep, once that is built

        module_calls = [call for call in self.body if call.module is not None]
        self._model_inputs = self._sources(module_calls)
        if not self._model_inputs:
            # The script computes with its weights directly. Take its first data that is no scalar.
            self._model_inputs = [value for value in self._sources(self.body) if value.shape][:1]
        self._batch_sizes = batch_sizes_of(map(_data_in, self._model_inputs))
        # The shapes of the step's inputs and results, for `_shape_before_flattening`.
        self._shapes = [value.shape for value in self._model_inputs]
        self._shapes += [shape for call in calls for shape in call.shapes]

    def slots_from_body(self, values: Iterable[Value]) -> list[int]:
        """Return the slots of those `values` that the body makes or changes."""
        body_slots = {
            slot for call in self.body for slot in (*call.results.values(), *call.changed)
        }
        return list(dict.fromkeys(value.slot for value in values if value.slot in body_slots))

    def build_model(self, output_slots: list[int]) -> tuple[Model, list[str]]:
        """Return the body as a model, and the path in its output of each of `output_slots`."""
        if len(self.body) == 1:
            model = self._lone_module(self.body[0])
            paths = {slot: path for path, slot in self.body[0].results.items()}
            if model and paths.keys() >= set(output_slots):
                return model, [paths[slot] for slot in output_slots]
        return self._whole_step(output_slots), [f"[{i}]" for i in range(len(output_slots))]

    def data_of(self, calls: list[RecordedCall], given: set[int]) -> _Data:
        """Sort the data that `calls` take into batch and constants. `given` slots are skipped."""
        data = _Data()
        for value in self._sources(calls):
            if value.slot in given:
                continue
            tensor = _data_in(value)
            starts_with_batch_size = bool(value.shape) and value.shape[0] in self._batch_sizes
            is_batch = value in self._model_inputs or starts_with_batch_size
            leading_shape = () if is_batch else self._shape_before_flattening(value)
            if leading_shape:
                tensor = tensor.unflatten(0, leading_shape)
            if is_batch or leading_shape:
                data.batch.append(tensor)
                data.batch_slots.append((value.slot, len(leading_shape)))
            else:
                data.constants[value.slot] = tensor
        return data

    def to_tape_call(self, recorded: RecordedCall) -> Call:
        """Free a call from the script's device, batch size and modules."""
        call = _to_call(recorded)
        if recorded.module is not None:
            call = replace(call, function=self._module_names[recorded.module])
        if recorded.function in _RESHAPES and _has_batch_built_in(recorded):
            tensor_slot = call.args[0]
            result_shape = recorded.shapes[0]
            call = replace(call, args=(tensor_slot, (-1, *result_shape[1:])), kwargs={})
        return replace(call, leaves_autocast=bool(self._autocast and not recorded.autocast))

    def _is_weight(self, value: Value) -> bool:
        is_trained = value.leaf is not None and value.leaf in self._step.trained
        return is_trained or isinstance(value.leaf, nn.Parameter)

    def _needs_model(self, call: RecordedCall) -> bool:
        """Whether the call is the body's: it runs a module, takes gradients or uses a weight."""
        if call.module is not None or call.function is torch.autograd.grad:
            return True
        return any(map(self._stands_for_weight, call.inputs))

    def _stands_for_weight(self, value: Value) -> bool:
        """Whether it is a weight, or a tensor that is made from weights alone, as `weight.T` is."""
        call = value.made_by
        if call is None or call.module is not None or not value.shape:
            return self._is_weight(value)
        return bool(call.inputs) and all(map(self._stands_for_weight, call.inputs))

    def _sources(self, calls: Iterable[RecordedCall]) -> list[Value]:
        """Return the data that `calls` take: their inputs that are neither results nor weights."""
        inputs = _inputs_of(calls)
        return [value for value in inputs if not value.made_by and not self._is_weight(value)]

    def _shape_before_flattening(self, value: Value) -> tuple[int, ...]:
        """Return the sizes that were merged into the value's first dimension, if any were.

        Targets are flattened to match the logits, so one of the step's tensors has those sizes.
        """
        if not value.shape:
            return ()
        for shape in self._shapes:
            has_batch = self._batch_sizes & set(shape[:2])
            for dims in range(2, len(shape) + 1):
                if has_batch and math.prod(shape[:dims]) == value.shape[0]:
                    return shape[:dims]
        return ()

    def _lone_module(self, call: RecordedCall) -> Model | None:
        """Return the call's module with its own arguments, if a workload can hold those."""
        if call.module is None or any(map(self._is_weight, call.inputs)):
            return None
        tensors = {value.slot: _data_in(value) for value in call.inputs}
        args, kwargs = map_tensors(
            lambda _, slot: tensors[slot.index],
            (call.args, call.kwargs),
            is_leaf=lambda _, leaf: isinstance(leaf, Slot),
        )
        # The accuracy compare takes positional or keyword arguments but not both, so name them all.
        if args and kwargs:
            parameters = list(forward_signature(call.module).parameters.values())[: len(args)]
            names = [
                p.name for p in parameters if p.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
            ]
            if len(names) < len(args):
                return None
            kwargs = dict(zip(names, args, strict=True)) | kwargs
            args = ()
        # Given this count of a whole step's tokens, a transformers model would divide its loss by
        # it, and the loss would not be the mean over the present batch.
        kwargs.pop("num_items_in_batch", None)
        return Model(call.module, args, kwargs, self._autocast)

    def _whole_step(self, output_slots: list[int]) -> Model:
        """Return a model whose module holds all of the body's weights, and replays its calls."""
        data = self.data_of(self.body, given=set())
        differentiated = []
        if any(call.function is torch.autograd.grad for call in self.body):
            differentiated = [v.slot for v in self._sources(self.body) if v.leaf is not None]
        # The tape refers to modules and weights by name, so it is filled in once they are attached.
        whole = WholeStep(
            tape=Tape(calls=[], batch=[]),
            state_names={},
            output_slots=output_slots,
            differentiated_slots=differentiated,
        )

        # Outer modules are attached first, so that their parts are found within them.
        modules = dict.fromkeys(call.module for call in self.body if call.module is not None)
        parts = {part for module in modules for part in module.modules() if part is not module}
        for module in sorted(modules, key=lambda module: module in parts):
            self._module_names[module] = self._attach(whole, module, type(module).__name__)
        for value in filter(self._is_weight, _inputs_of(self.body)):
            whole.state_names[value.slot] = self._attach(whole, value.leaf, "weight")
        for index, (slot, constant) in enumerate(data.constants.items()):
            whole.register_buffer(f"constant_{index}", constant, persistent=False)
            whole.state_names[slot] = f"constant_{index}"

        whole.tape = Tape([self.to_tape_call(call) for call in self.body], data.batch_slots)
        return Model(whole, tuple(data.batch), {}, self._autocast)

    def _attach(self, whole: WholeStep, part: Any, default_name: str) -> str:
        """Make a module or a weight a part of `whole`, unless it is one, and return its name.

        It keeps the script's name, such as `agent.critic`. A name that is taken gets underscores.
        """
        for name, present in (*whole.named_modules(), *whole.named_parameters()):
            if present is part:
                return name

        *path, name = self._step.names.get(id(part), default_name).split(".")
        owner: nn.Module = whole
        names = []
        for owner_name in path:  # an owner that was never called becomes an empty nn.Module
            while hasattr(owner, owner_name) and type(getattr(owner, owner_name)) is not nn.Module:
                owner_name += "_"
            if not hasattr(owner, owner_name):
                owner.add_module(owner_name, nn.Module())
            owner = owner.get_submodule(owner_name)
            names.append(owner_name)
        while hasattr(owner, name):
            name += "_"

        # A script's optimizer may train a plain tensor, but a module registers only a Parameter.
        if not isinstance(part, nn.Module | nn.Parameter):
            part.__class__ = nn.Parameter
        setattr(owner, name, part)
        return ".".join([*names, name])


def _in_order(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    return sorted(set(calls), key=lambda call: call.order)


def _with_their_sources(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Return `calls` and all the calls that lead to them, in the script's order."""
    needed: set[RecordedCall] = set()
    for call in reversed(_in_order(calls)):
        if call not in needed:
            needed.update([call, *calls_behind(call.inputs, before=call.order)])
    return _in_order(needed)


def _inputs_of(calls: Iterable[RecordedCall]) -> list[Value]:
    return list(dict.fromkeys(value for call in calls for value in call.inputs))


def _data_in(value: Value) -> Tensor:
    """Return the tensor behind a value that no call made: its copy, or else the leaf itself."""
    tensor = value.leaf if value.copy is None else value.copy
    assert tensor is not None
    return tensor.detach()


def _to_call(recorded: RecordedCall) -> Call:
    """Return the call with the CPU for every device, which stands for the device of a replay."""
    function = recorded.function
    args = recorded.args
    if function in (Tensor.cuda, Tensor.cpu):
        function = Tensor.to
        args = (args[0], torch.device("cpu"))
    args, kwargs = map_tensors(
        lambda *_: torch.device("cpu"), (args, recorded.kwargs), is_leaf=_is_device
    )
    return Call(function, args, kwargs, recorded.results, recorded.changed, recorded.has_gradients)


def _is_device(_: str, value: Any) -> bool:
    is_name = isinstance(value, str) and value.partition(":")[0] in ("cpu", "cuda")
    return is_name or isinstance(value, torch.device)


def _has_batch_built_in(reshape: RecordedCall) -> bool:
    """Whether a reshape states its first size, which must become -1 to take any batch."""
    sizes = reshape.args[1:]
    if len(sizes) == 1 and isinstance(sizes[0], Sequence):
        sizes = sizes[0]
    if not sizes or not reshape.shapes or not all(isinstance(size, int) for size in sizes):
        return False
    input_shape = reshape.inputs[0].shape
    keeps_first_size = bool(input_shape) and sizes[0] == input_shape[0]
    states_every_size = -1 not in sizes
    is_empty = 0 in reshape.shapes[0]  # torch cannot work out a -1 beside a size of 0
    return not is_empty and (keeps_first_size or states_every_size)


def _check_replay(calls: list[RecordedCall], losses: list[Loss], output_slots: list[int]) -> Values:
    """Require that the calls give the script's losses, and return the body's outputs.

    A call that uses weights or draws random numbers is not made. Its recorded results stand in.
    """
    device = losses[0].number.device
    sources = [value for value in _inputs_of(calls) if value.copy is not None]
    values = {value.slot: _data_in(value).clone() for value in sources}
    try:
        for call in calls:
            if call.copies:
                values |= {slot: copy.clone() for slot, copy in call.copies.items()}
            else:
                with torch.no_grad(), autocast_to(device, call.autocast):
                    _to_call(call).replay(values, device)
    except Exception as error:  # the script's own functions may raise anything
        raise NotReplayable(f"its calls fail when they are made again ({error!s:.100})") from None

    for loss in losses:
        replayed = values[loss.value.slot].float()
        if not torch.allclose(replayed, loss.number.float(), _REPLAY_TOLERANCE, equal_nan=True):
            raise NotReplayable("its calls give another result when they are made again")
    return {slot: values[slot] for slot in output_slots}


def _is_divisible(criterion: LossTape, outputs: Values, targets: Any) -> bool:
    """Whether the loss also takes half of the batch. It may have the batch's size built in."""
    tensors = named_tensors((outputs, targets)).values()
    samples = math.gcd(*(len(tensor) for tensor in tensors if tensor.ndim))
    if samples < 2:  # the tensors have no common first dimension, so each is halved on its own
        samples = 2

    def second_half(_: str, tensor: Tensor) -> Tensor:
        if not tensor.ndim:
            return tensor
        # A flattened tensor has several rows for each sample, so the cut falls between samples.
        first_row = len(tensor) * (samples // 2) // samples
        return tensor[first_row:].clone()

    try:
        criterion.replay(*map_tensors(second_half, (outputs, targets)))
    except (RuntimeError, ValueError, IndexError):
        return False
    return True
