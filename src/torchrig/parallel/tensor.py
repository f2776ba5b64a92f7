"""Tensor parallelism by a plan, through our own layers or through DTensor."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor import parallel as tp

from torchrig import devices
from torchrig.errors import RigError, nearest
from torchrig.models import catalog, snapshots
from torchrig.models.nested import map_tensors, named_tensors
from torchrig.models.training import Trainer, adam
from torchrig.models.workload import Workload, local_part
from torchrig.numerics import errors
from torchrig.parallel import fsdp, linear, traffic
from torchrig.parallel.protocol import Comparison, ParallelStrategy
from torchrig.parallel.stages import CannotSplit

Plan = Mapping[str, str]  # module name to "column" or "row"
BLOCK_PLAN = {
    "attention.qkv": "column",
    "attention.out": "row",
    "mlp.up": "column",
    "mlp.down": "row",
}
BLOCK_PARTS = {
    "mlp": {"up": "column", "down": "row"},
    "attention": {"qkv": "column", "out": "row"},
}
_NORMS = ("norm1", "norm2")
_HEAD_COUNTS = ("heads", "num_heads", "n_heads", "num_attention_heads", "num_key_value_heads")
STEPS = 3


def resolve(plan: Plan, module: nn.Module, ranks: int) -> dict[str, str]:
    """Expand the patterns. DTensor only warns of one that matches nothing, and shards nothing."""
    modules, found = dict(module.named_modules()), dict[str, str]()
    for pattern, style in plan.items():
        if not (names := [name for name in modules if name and fnmatchcase(name, pattern)]):
            raise RigError(f"plan: {pattern!r} matches no module. {nearest(pattern, modules)}")
        found |= dict.fromkeys(names, "column" if style.startswith("col") else "row")
    owners = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
    for name, style in found.items():
        layer, parent = modules[name], modules[name.rpartition(".")[0]]
        if type(layer) is not nn.Linear:
            raise CannotSplit(
                f"{name} is a {type(layer).__name__}, and only nn.Linear can be split"
            )
        if owners[id(layer.weight)] > 1:
            raise CannotSplit(f"{name} shares its weight with another module")
        sizes = {key: getattr(parent, key, None) for key in _HEAD_COUNTS}
        sizes["features"] = layer.out_features if style == "column" else layer.in_features
        for key, size in sizes.items():
            if isinstance(size, int) and size % ranks:
                what = "features" if key == "features" else "heads"
                raise RigError(f"{name}: {size} {what} do not divide by {ranks} ranks.")
    return found


def cannot_run(engine: str, work: Workload, ranks: int, *, is_block: bool) -> str | None:
    if engine == "mesh" and (ranks < 4 or ranks % 2):
        return "FSDP2 on a 2-D mesh needs an even number of ranks, at least 4"
    if engine == "mesh" and work.batch % 2:
        return f"a batch of {work.batch} does not divide between two replicas"
    if engine == "sequence" and not is_block:
        return "a plan does not say where a model's tokens can be split"
    if engine == "sequence" and work.args[0].shape[1] % ranks:
        return f"{work.args[0].shape[1]} tokens do not divide by {ranks} ranks"
    return None


def mixed_adam(parameters: Iterable[nn.Parameter], **options: Any) -> torch.optim.Optimizer:
    """One group for each kind of tensor: Adam's foreach path, CUDA's default, cannot mix them."""
    kinds: dict[Any, list[nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return adam([{"params": group} for group in kinds.values()], **options)  # type: ignore[misc]


@cache
def _mesh(kind: str, data_parallel: int) -> DeviceMesh:
    shape = (data_parallel, dist.get_world_size() // data_parallel)
    return init_device_mesh(kind, shape, mesh_dim_names=("data", "tensor"))


class Split(Trainer, ParallelStrategy):
    """This rank's part of a model that `engine` split: own, dtensor, sequence, mesh or dense."""

    def __init__(
        self,
        whole: Workload,
        engine: str,
        plan: Plan,
        device: torch.device,
        layers: linear.Layers = linear.RIGHT,
        **adam_options: Any,
    ) -> None:
        self.whole, self.engine, self.plan, self.layers = whole, engine, plan, layers
        self.cut: Callable[[Tensor], Tensor] = lambda tensor: tensor  # a whole output to our part
        self.replicas = 2 if engine == "mesh" else 1
        self.ways = 1 if engine == "dense" else dist.get_world_size() // self.replicas
        self.units: list[list[nn.Parameter]] = []
        work = whole.copy(device)
        self.dense_sizes = {name: p.numel() for name, p in work.module.named_parameters()}
        if engine == "own":
            for name, style in plan.items():
                dense: Any = work.module.get_submodule(name)
                work.module.set_submodule(name, layers[style](dense))
        elif engine != "dense":
            work = self._with_dtensor(work, _mesh(device.type, self.replicas))
        args, kwargs = map_tensors(_wanting_gradient, (work.args, work.kwargs))
        self.work = replace(work, args=args, kwargs=kwargs)
        super().__init__([self.work], device, None, lambda ps: mixed_adam(ps, **adam_options))

    def backward(self) -> Tensor:
        for tensor in self.work.tensors.values():
            tensor.grad = None
        loss = super().backward()
        for p in self.module.parameters():
            # Each rank saw only its own tokens. Left partial, Adam would reduce these twice.
            if isinstance(p.grad, DTensor) and any(way.is_partial() for way in p.grad.placements):
                p.grad = p.grad.redistribute(placements=p.placements)  # type: ignore[attr-defined]
        return loss

    def checks(self) -> Iterator[Comparison]:
        for dtype in _checked_dtypes(self.device):
            work = self.whole.copy(dtype=dtype)
            dense = Dense(work, self.plan, self.device, self.replicas)
            twin = type(self)(
                work, self.engine, self.plan, self.device, self.layers, **dense.adam_options
            )
            for kind, error in twin.errors(dense.results).items():
                yield Comparison(f"{kind} match", error, dense.tolerance(kind), {"dtype": dtype})
        yield Comparison("weights are sharded", self.unsharded_share(), 0)

    def controls(self) -> Iterator[Comparison]:
        """On a small MLP with GELU, in which each of these mistakes is sure to show."""
        block = catalog.load("transformer_small", input_shape=[4, 16 * dist.get_world_size()])
        plan = BLOCK_PARTS["mlp"]
        for dtype in _checked_dtypes(self.device):
            mlp = block.using(block.module.get_submodule("mlp")).copy(dtype=dtype)
            dense = Dense(mlp, plan, self.device)
            for name, layers in linear.CONTROLS.items():
                broken = Split(mlp, "own", plan, self.device, layers, **dense.adam_options)
                error = broken.errors(dense.results)["outputs"]
                yield Comparison(name, error, errors.tolerance(dtype), {"dtype": dtype})

    def results(self) -> dict[str, dict[str, Tensor]]:
        """The first step's outputs and gradients, and the change of weights after several."""
        start, outputs = self._whole(lambda p: p), []
        hook = self.module.register_forward_hook(lambda _, __, output: outputs.append(output))
        self.backward()
        hook.remove()
        parts = [named_tensors(output, "output") for output in outputs]
        inputs = {name: t.grad for name, t in self.work.tensors.items() if t.grad is not None}
        found = {
            "outputs": {name: torch.cat([p[name].detach() for p in parts]) for name in parts[0]},
            "input gradients": {name: g / self.replicas for name, g in inputs.items()},
            "weight gradients": self._whole(lambda p: p.grad),
        }
        self.update()
        for _ in range(STEPS - 1):
            self.step()
        found[f"weights after {STEPS} steps"] = errors.changes(self._whole(lambda p: p), start)
        return {name: tensors for name, tensors in found.items() if tensors}

    def errors(self, dense: dict[str, dict[str, Tensor]]) -> dict[str, float]:
        own = self.results()
        expected = {
            kind: tensors if "weight" in kind else {k: self.cut(t) for k, t in tensors.items()}
            for kind, tensors in dense.items()
        }
        return {kind: errors.worst_error(own.get(kind, {}), expected[kind]) for kind in expected}

    def unsharded_share(self) -> float:
        """How far the planned weights on this rank are from an equal share of the dense ones."""
        weights = {name: self.module.get_parameter(f"{name}.weight") for name in self.plan}
        held = sum(local_part(w).numel() for w in weights.values())
        dense = sum(self.dense_sizes[f"{name}.weight"] for name in weights)
        return abs(held * self.ways * self.replicas / dense - 1)

    def traffic_in_theory(self, crossings: list[tuple[str, int]] | None = None) -> traffic.Traffic:
        """Megatron's count: an all-reduce after each row layer, and one in each column's backward.

        Sequence parallelism turns each into a reduce-scatter and an all-gather.
        """
        if crossings is None:
            crossings = _Probe(self.whole, self.plan, self.device).crossings
        count, size = len(crossings), sum(size for _, size in crossings) // self.replicas
        if self.engine == "sequence":
            norms = [p for name in _NORMS for p in self.module.get_submodule(name).parameters()]
            small = (len(norms), sum(p.numel() * p.element_size() for p in norms))
            return {
                "all_gather": (count, size),
                "reduce_scatter": (count, size),
                "all_reduce": small,
            }
        sharding = fsdp.fsdp_traffic(self.units, self.replicas) if self.units else {}
        return traffic.add({"all_reduce": (count, size)}, sharding)

    def _with_dtensor(self, work: Workload, mesh: DeviceMesh) -> Workload:
        by_tokens = self.engine == "sequence"
        column = {"input_layouts": Shard(1)} if by_tokens else {}
        row = {"output_layouts": Shard(1)} if by_tokens else {}
        styles: dict[str, Any] = {
            name: tp.ColwiseParallel(**column) if style == "column" else tp.RowwiseParallel(**row)  # type: ignore[arg-type]
            for name, style in self.plan.items()
        }
        styles |= {name: tp.SequenceParallel() for name in _NORMS if by_tokens}
        tp.parallelize_module(work.module, mesh["tensor"], styles)
        if by_tokens:
            assert work.targets is not None
            self.cut = lambda tensor: tensor.chunk(self.ways, 1)[dist.get_rank()].contiguous()
            whole_loss = work.criterion
            return replace(
                work,
                args=(self.cut(work.args[0]),),
                targets=self.cut(work.targets),
                criterion=lambda output, targets: whole_loss(output, targets) / self.ways,
            )
        if self.engine == "mesh":
            index = mesh["data"].get_local_rank()
            self.cut = lambda tensor: tensor.chunk(self.replicas)[index]
            self.units = fsdp.shard_with_fsdp(work, mesh["data"])
            return work.chunks(self.replicas)[index]
        return work

    def _whole(self, pick: Callable[[nn.Parameter], Tensor | None]) -> dict[str, Tensor]:
        return {
            name: snapshots.snapshot(linear.whole(self.module, name, tensor))
            for name, p in self.module.named_parameters()
            if (tensor := pick(p)) is not None
        }


class _Probe:
    """One step of the unsplit model: its gradients, and what would cross between ranks."""

    def __init__(self, work: Workload, plan: Plan, device: torch.device) -> None:
        dense = Split(work, "dense", plan, device)
        self.crossings: list[tuple[str, int]] = []
        for name, style in plan.items():
            dense.module.get_submodule(name).register_forward_hook(partial(self._note, style))
        self.gradients = dense.checked_step()

    def _note(self, style: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if style == "row":
            self.crossings.append((style, output.nbytes))
        elif args[0].requires_grad:
            self.crossings.append((style, args[0].nbytes))


class Dense:
    """The unsplit model's results, and the sizes that theory says must cross between ranks."""

    def __init__(self, work: Workload, plan: Plan, device: torch.device, replicas: int = 1) -> None:
        probe = _Probe(work, plan, device)
        self.crossings = probe.crossings
        size = errors.rms(probe.gradients.values())
        self.adam_options: dict[str, Any] = {"lr": 1e-3, "eps": size}
        dense = Split(work, "dense", plan, device, **self.adam_options)
        dense.chunks = dense.work.chunks(replicas)
        self.results = dense.results()
        self._weight_size = errors.rms(snapshots.weights(dense.module).values())

    def tolerance(self, kind: str) -> float:
        """A small change to a weight is also rounded to that weight's own last digit."""
        tensors = list(self.results[kind].values())
        allowed, eps = errors.tolerance(tensors[0].dtype), torch.finfo(tensors[0].dtype).eps
        if not kind.startswith("weights after"):
            return allowed
        return allowed + STEPS * eps * max(self._weight_size, 1.0) / errors.rms(tensors)


def _checked_dtypes(device: torch.device) -> list[torch.dtype]:
    return [torch.float64, torch.float32] if devices.has_float64(device) else [torch.float32]


def _wanting_gradient(_: str, tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())
