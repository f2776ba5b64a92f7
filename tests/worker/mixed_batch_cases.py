"""Candidates whose ranks have their own batches. All the tests share one pair of ranks."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from sharded_cases import run_cases
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.nn.parallel import DistributedDataParallel

import torchrig
from benchmarks import mixed_batches, shards, split_tokens
from benchmarks.mixed_batches import WIDTH, Experts, GatheredContrast, SplitExperts, own_batch
from benchmarks.shards import Exchange, summed
from torchrig.core.errors import RigError

CASES = {}
joined = partial(torchrig.compare, batch="joined")


def case(function):
    CASES[function.__name__] = function


def run_all(folder):
    run_cases(CASES, folder)


def chain(*makers):
    torch.manual_seed(0)
    return nn.Sequential(*(make() for make in makers))


def linear():
    return nn.Linear(WIDTH, WIDTH)


def samples(is_unequal=False):
    return own_batch(0, is_unequal)[0]


def ddp(model):
    return DistributedDataParallel(copy.deepcopy(model))


def fsdp(model, **options):
    model = copy.deepcopy(model)
    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)), **options)
    return model


def towers(fault, is_unequal=False, **options):
    reference, candidate, _ = mixed_batches.plant(fault, 0)
    return joined(reference, candidate, own_batch(0, is_unequal), **options)


CASES["towers, unequal shares"] = partial(towers, None, True)
CASES["towers in bfloat16"] = partial(towers, None, autocast=torch.bfloat16)
CASES |= {fault: partial(towers, fault, True) for fault in mixed_batches.FAULTS}


@case
def towers_with_equal_inputs_on_all_ranks():
    reference, candidate, _ = mixed_batches.plant(None, 0)
    return joined(reference, candidate, tuple(torch.randn(2, 6, WIDTH)))


@case
def towers_on_their_own_batches():
    reference, candidate, _ = mixed_batches.plant(None, 0)
    return torchrig.compare(reference, candidate, own_batch(0), batch="own")


def towers_by_default(fault):
    reference, candidate, _ = mixed_batches.plant(fault, 0)
    return torchrig.compare(reference, candidate, own_batch(0, is_unequal=True))


CASES |= {f"by default, {f}": partial(towers_by_default, f) for f in (None, *mixed_batches.FAULTS)}


@case
def two_plain_batch_norms():
    norm = partial(nn.BatchNorm1d, WIDTH)
    reference = chain(linear, norm, nn.Dropout, linear, partial(nn.LayerNorm, WIDTH), norm)
    return torchrig.compare(reference, ddp(reference), samples())


def experts(divisor, wrap, **options):
    reference = chain(linear, Experts)
    candidate = copy.deepcopy(reference)
    candidate[1] = SplitExperts(candidate[1])
    candidate[1].divisor = divisor
    return torchrig.compare(reference, wrap(candidate), samples(), **options)


def averaged_in_hooks(model):
    for name, parameter in model.named_parameters():
        if name != "1.weight":
            parameter.register_hook(lambda gradient: summed(gradient) / 2)
    return model


for wrap in (mixed_batches.under_ddp, averaged_in_hooks):
    CASES[f"experts {wrap.__name__}"] = partial(experts, 2, wrap)
    CASES[f"summed experts {wrap.__name__}"] = partial(experts, 1, wrap)


def experts_under_fsdp(factor):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "ep"))
    reference = chain(linear, Experts)
    candidate = copy.deepcopy(reference)
    candidate[1] = SplitExperts(candidate[1])
    weight = DTensor.from_local(candidate[1].weight.detach(), mesh["ep"], [Shard(0)])
    candidate[1].weight, candidate[1].divisor = nn.Parameter(weight), 1
    fully_shard(candidate[1].router, mesh=init_device_mesh("cpu", (2,)))
    fully_shard(candidate[1], mesh=mesh["dp"]).set_gradient_divide_factor(factor)
    fully_shard(candidate, mesh=init_device_mesh("cpu", (2,)))
    return torchrig.compare(reference, candidate, samples())


CASES["experts divided by FSDP2"] = partial(experts_under_fsdp, 2.0)
CASES["experts not divided by FSDP2"] = partial(experts_under_fsdp, 1.0)


class ExpertList(nn.Module):
    """Calls only the experts that have tokens. Split, each rank holds one and sees all tokens."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([linear(), linear()])
        for expert in self.experts:
            nn.init.constant_(expert.bias, 0.5)  # its values do not show whose it is

    def forward(self, x):
        if len(self.experts) == 1:
            everyones = GatheredContrast().gathered(x)
            is_own = (everyones[:, :1] > 0) == bool(dist.get_rank())
            total = Exchange.apply(self.experts[0](everyones) * is_own, summed, summed)
            return total.chunk(2)[dist.get_rank()]
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if len(rows := ((x[:, 0] > 0) == bool(number)).nonzero()[:, 0]):
                result = result.index_add(0, rows, expert(x[rows]))
        return result


@case
def an_expert_with_no_tokens_on_one_rank():
    reference = chain(ExpertList)
    candidate = copy.deepcopy(reference)
    del candidate[0].experts[1 - dist.get_rank()]
    for parameter in candidate.parameters():
        parameter.register_hook(lambda gradient: gradient / 2)
    return torchrig.compare(reference, candidate, samples().abs() - 0.5 * dist.get_rank())


def against_a_gathering_reference(contrast):
    torch.manual_seed(0)
    reference = mixed_batches.Towers()
    reference.contrast = GatheredContrast()
    reference.norm = reference.experts = nn.Identity()
    candidate = copy.deepcopy(reference)
    candidate.contrast = contrast
    return torchrig.compare(reference, ddp(candidate), own_batch(0))


@case
def no_gradient_through_a_gather_twice():
    contrast = GatheredContrast()
    contrast.on_gradient = torch.clone
    return [against_a_gathering_reference(contrast) for _ in range(2)]


CASES["both gather"] = lambda: against_a_gathering_reference(GatheredContrast())
CASES["only the reference gathers"] = lambda: against_a_gathering_reference(
    mixed_batches.Contrast()
)


class Centre(nn.Module):
    def forward(self, x):
        return x - Exchange.apply(x.nan_to_num().mean(0), summed, summed) / 2


@case
def one_rank_cannot_replay():
    x = samples()
    x[0, 0] = torch.nan if dist.get_rank() else 0
    return torchrig.compare(chain(Centre), None, x)


def plain(wrap, *makers):
    reference = chain(linear, *makers)
    targets = torch.arange(len(samples(True))) % WIDTH
    loss = partial(nn.functional.cross_entropy, target=targets)
    return joined(reference, wrap(reference), samples(True), loss=loss)


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) * x.exp() * (0.9 + torch.rand(len(x), 1)).floor()


CASES["joined under DDP"] = partial(plain, ddp, nn.Dropout, Noisy, nn.ReLU, linear)
CASES["joined under FSDP2"] = partial(plain, fsdp, nn.Tanh, linear)
CASES["joined with a plain BatchNorm"] = partial(plain, ddp, partial(nn.BatchNorm1d, WIDTH))


@case
def joined_and_tensor_parallel():
    reference, tokens = shards.subject(0, layers=1)
    return joined(reference, shards.split_by_hand(reference), tokens)


class OwnLoss(nn.Module):
    def __init__(self, weight=1.0):
        super().__init__()
        self.layer, self.criterion, self.weight = linear(), nn.MSELoss(), weight

    def forward(self, x, targets):
        return self.criterion(self.layer(x), targets) * self.weight


def own_loss(is_unequal, is_weighted):
    inputs, reference = own_batch(0, is_unequal), chain(OwnLoss)[0]
    candidate = ddp(reference)
    if is_weighted:
        candidate.module.weight = 2 * len(inputs[0]) / int(summed(torch.tensor(len(inputs[0]))))
    return joined(reference, candidate, inputs)


CASES["a loss on each rank"] = partial(own_loss, False, False)
CASES["a loss weighted by samples"] = partial(own_loss, True, True)
CASES["a mean of unequal means"] = partial(own_loss, True, False)


@case
def joined_with_a_fault_between_modules():
    reference = chain(linear, nn.Tanh, linear)
    candidate = copy.deepcopy(reference)
    candidate[0].register_forward_hook(lambda _, x, y: y if x[0].requires_grad else 1.1 * y)
    return joined(reference, ddp(candidate), samples(True))


@case
def refusals():
    model, rank, said = chain(linear), dist.get_rank(), []
    for reference, inputs in [
        (model, torch.ones(2, 3 + rank, WIDTH)),
        (model, torch.ones(rank, WIDTH)),
        (model, (samples(), torch.tensor(rank))),
        (chain(Centre), samples()),
        (chain(partial(nn.Unflatten, 0, (2, 3))), samples()),
    ]:
        try:
            joined(reference, None, inputs)
        except RigError as error:
            said.append(str(error))
    return said


def under_a_policy(policy, approximate):
    reference = chain(linear, nn.GELU, linear)
    candidate = fsdp(reference, mp_policy=policy)
    candidate[1].approximate = approximate
    return torchrig.compare(reference, candidate, 3 * samples())


POLICIES = {
    "weights": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
    "everything": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16),
}
for name, policy in POLICIES.items():
    CASES[f"bfloat16 {name}"] = partial(under_a_policy, policy, "none")
    CASES[f"bfloat16 {name}, another GELU"] = partial(under_a_policy, policy, "tanh")


@case
def a_policy_that_casts_only_the_output():
    reference = chain(linear, nn.Tanh)
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    return torchrig.compare(reference, fsdp(reference, mp_policy=policy), samples())


@case
def a_policy_beside_dtensors():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    reference = chain(partial(nn.LayerNorm, WIDTH), linear, nn.Tanh, linear)
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    candidate = parallel.parallelize_module(copy.deepcopy(reference), mesh["tp"], plan)
    fully_shard(candidate, mesh=mesh["dp"], mp_policy=POLICIES["weights"])
    candidate[0].eps = 1e-3
    return torchrig.compare(reference, candidate, torch.randn(4, WIDTH))


def split_decoder(kind, is_faulty):
    reference, candidate, inputs, _, batch = split_tokens.plant(kind, 0, is_faulty)
    return torchrig.compare(reference, candidate, inputs, batch=batch)


for kind in ("gathered keys taken to be in order", "tokens returned in the wrong order"):
    CASES[kind] = partial(split_decoder, kind, True)
    CASES[f"healthy twin: {kind}"] = partial(split_decoder, kind, False)
