"""Checks that the mean gradient of a batch's shares is the gradient of the whole batch.

A share is the part of the batch that one rank takes. A strategy's own checks cannot find this
fault: they compare with one device that takes the same shares, so both sides would be wrong alike.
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
    """Record an alarm if the mean gradient of `count` shares is off the whole batch's.

    Returns the parameters that only some of the shares use.
    """
    probe = work.copy(ctx.device)
    # BatchNorm's statistics always differ between shares, which is known and is no cause for alarm.
    _freeze_batch_statistics(probe.module)
    whole_gradients, is_real_loss = _run_backward(probe)

    means = dict.fromkeys(whole_gradients, torch.zeros(()))
    partly_unused: set[str] = set()
    for share in probe.chunks(count):
        gradients, _ = _run_backward(share)
        partly_unused |= whole_gradients.keys() - gradients.keys()
        means = {name: mean + gradients.get(name, 0) / count for name, mean in means.items()}

    if is_real_loss and whole_gradients:
        expected = torch.cat([gradient.flatten() for gradient in whole_gradients.values()])
        actual = torch.cat([means[n].expand_as(g).flatten() for n, g in whole_gradients.items()])
        error = relative_error(actual, expected)
        if ALARM < error < math.inf:
            cause = _guess_cause(work, count, error_of_sum=relative_error(count * actual, expected))
            ctx.finding(
                f"{work.name}: the mean gradient of {count} shares is {error:.0%} off the whole "
                f"batch's, so a split trains another model than one device. {cause}",
                alarm=True,
            )
    partly_unused_by_rank = ctx.gather(partly_unused)
    return sorted(set().union(*partly_unused_by_rank))


def _freeze_batch_statistics(root: nn.Module) -> None:
    for module in root.modules():
        per_sample = isinstance(module, nn.InstanceNorm1d | nn.InstanceNorm2d | nn.InstanceNorm3d)
        if hasattr(module, "track_running_stats") and not per_sample:  # any kind of BatchNorm
            module.eval()


def _run_backward(work: Workload) -> tuple[dict[str, Tensor], bool]:
    """Return the gradients, and whether the loss is the model's own and not our stand-in."""
    work.module.zero_grad()
    output = work.forward()
    work.loss(output).backward()
    return snapshots.gradients(work.module), has_real_loss(work, output)


def _guess_cause(work: Workload, count: int, error_of_sum: float) -> str:
    """Explain the mismatch. `error_of_sum` is the error if the shares' gradients are summed."""
    if error_of_sum <= ALARM:
        return "The loss is a sum over samples, and ranks average: make it a mean."
    counts = _unequal_token_counts(work.chunks(count))
    if counts:
        return (
            f"The likely cause is unequal token counts ({', '.join(map(str, counts))}): each share "
            "takes the mean over its own tokens. Divide its sum by the whole batch's count."
        )
    return (
        "The likely cause is a loss that is no plain mean over samples: it is weighted, it counts "
        "unequal numbers of tokens, or it compares samples, as contrastive and balancing losses do."
    )


def _unequal_token_counts(shares: list[Workload]) -> list[int]:
    """Return each share's number of tokens if those differ, and otherwise an empty list.

    Any input may be the labels or a mask. So each is counted as labels, without the ignored ones,
    and each input of only zeros and ones is also counted as a mask.
    """
    tensors_by_share = [[*share.tensors.values(), share.targets] for share in shares]
    label_counts = []
    mask_counts = []
    for parts in zip(*tensors_by_share, strict=True):  # one input, as each share has it
        if parts[0] is None:
            continue
        label_counts.append([int((part != IGNORED_LABEL).sum()) for part in parts])
        if all(_is_mask(part) for part in parts):
            mask_counts.append([int((part != 0).sum()) for part in parts])

    for counts in label_counts + mask_counts:
        if len(set(counts)) > 1:
            return counts
    return []


def _is_mask(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and bool(((tensor == 0) | (tensor == 1)).all())
