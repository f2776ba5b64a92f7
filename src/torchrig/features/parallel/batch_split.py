"""Checks that the mean gradient of a batch's shares is the gradient of the whole batch.

No check of a strategy can see that. It is made against one device that takes the same shares, so
both sides would be wrong in the same way.
"""

import math
from collections.abc import Container

import torch
from torch import Tensor, nn

from torchrig.checks.tensor_error import relative_error
from torchrig.models import snapshots
from torchrig.models.user_models import has_real_loss
from torchrig.models.workload import Workload, freeze_unused
from torchrig.worker.context import Context

ALARM = 0.02  # rounding flips ReLUs, which moves a healthy ResNet's gradient by up to 1%
IGNORED_LABEL = -100  # torch's and transformers' mark of a token that has no loss


def freeze_and_report_unused(ctx: Context, work: Workload, keep: Container[str] = ()) -> None:
    """Freeze the parameters that get no gradient at all, for which DDP and FSDP2 would wait."""
    unused = freeze_unused(work, ctx.device, keep)
    if unused:
        ctx.finding(f"{work.name}: froze {len(unused)} unused parameters, such as {unused[0]}.")


def survey_shares(ctx: Context, work: Workload, count: int) -> list[str]:
    """Record an alarm if the mean is off. Gives the parameters that only some shares use."""
    probe = work.copy(ctx.device)
    for module in probe.module.modules():
        per_sample = isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
        if hasattr(module, "track_running_stats") and not per_sample:  # any kind of BatchNorm
            module.eval()  # batch statistics differ between shares, which the manual says
    whole, is_real = _gradients(probe)
    mean, unused = dict.fromkeys(whole, torch.zeros(())), set[str]()
    for share in probe.chunks(count):
        own, _ = _gradients(share)
        unused |= whole.keys() - own.keys()
        mean = {name: total + own.get(name, 0) / count for name, total in mean.items()}
    if is_real and whole:
        expected = torch.cat([gradient.flatten() for gradient in whole.values()])
        actual = torch.cat([mean[name].expand_as(whole[name]).flatten() for name in whole])
        if ALARM < (error := relative_error(actual, expected)) < math.inf:
            ctx.finding(
                f"{work.name}: the mean gradient of {count} shares is {error:.0%} off the whole "
                f"batch's, so a split trains another model than one device. "
                f"{_cause(work, count, relative_error(count * actual, expected))}",
                alarm=True,
            )
    return sorted({name for of_rank in ctx.gather(unused) for name in of_rank})


def _gradients(work: Workload) -> tuple[dict[str, Tensor], bool]:
    work.module.zero_grad()
    output = work.forward()
    work.loss(output).backward()
    return snapshots.gradients(work.module), has_real_loss(work, output)


def _cause(work: Workload, count: int, error_of_sum: float) -> str:
    if error_of_sum <= ALARM:
        return "The loss is a sum over samples, and ranks average: make it a mean."
    if counts := _unequal_token_counts(work.chunks(count)):
        return (
            f"The likely cause is unequal token counts ({', '.join(map(str, counts))}): each share "
            "takes the mean over its own tokens. Divide its sum by the whole batch's count."
        )
    return (
        "The likely cause is a loss that is no plain mean over samples: it is weighted, it counts "
        "unequal numbers of tokens, or it compares samples, as contrastive and balancing losses do."
    )


def _unequal_token_counts(shares: list[Workload]) -> list[int]:
    """Each share's count of labels that are not ignored, or of unmasked tokens, if unequal."""
    tensors = [[*share.tensors.values(), share.targets] for share in shares]
    versions = [same for same in zip(*tensors, strict=True) if same[0] is not None]
    counted = [[t != IGNORED_LABEL for t in same] for same in versions]
    counted += [[t != 0 for t in same] for same in versions if all(map(_is_mask, same))]
    for masks in counted:
        counts = [int(mask.sum()) for mask in masks]
        if len(set(counts)) > 1:
            return counts
    return []


def _is_mask(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.ndim > 1 and bool(((tensor == 0) | (tensor == 1)).all())
