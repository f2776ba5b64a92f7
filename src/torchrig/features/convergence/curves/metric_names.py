"""Reads a metric's name: which data it is of, whether it is a loss, and which way is better.

A name's split is the data that it mentions: training, validation or test. Its subject is the words
that say what was measured. `eval/avg_box_loss` has the split `val` and the subject {box, loss}.
"""

import re
from collections.abc import Collection
from functools import cache

from torchrig.core.errors import RigError, listed
from torchrig.core.metrics import Direction

UNNAMED = "value"  # the metric of a file that does not say what its numbers are
TRAINING = "train"
VALIDATION = "val"
TEST = "test"
SPLIT_BY_WORD = {
    **dict.fromkeys(["train", "training", "trn"], TRAINING),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev"], VALIDATION),
    **dict.fromkeys(["eval", "evaluation", "heldout", "holdout"], VALIDATION),
    **dict.fromkeys(["test", "testing"], TEST),
}
SPLIT_WORD = "|".join(SPLIT_BY_WORD)  # as a regular expression


def _word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOSSES = _word_set("loss losses nll ce xent crossentropy")
_RESCALED_LOSSES = _word_set("ppl perplexity bpb bpc")
_LOWER = _LOSSES | _RESCALED_LOSSES | _word_set("err error mse rmse mae mape wer cer fid lpips")
_HIGHER = _word_set(
    "acc accuracy top auc auroc auprc ap map iou miou dice precision recall fscore bleu sacrebleu"
    " rouge rougel rougelsum meteor psnr ssim reward rewards return returns rew mrr ndcg em"
    " pearson spearman spearmanr matthews mcc"
)
# With one of these, a name says something about a metric, as `loss_scale` does, and is not it.
_DERIVED = _word_set(
    "scale scaler scaling weight coef coeff coefficient lambda std stdev var variance count num"
    " time runtime second seconds samples tokens grad norm delta diff gap change drop improvement"
    " neg negative patience threshold iterations spikes"
)
# A loss with one of these is one term of the loss, or not its latest value.
_PARTIAL = _word_set("aux auxiliary z kl reg balance balancing router best min max smooth smoothed")
_FILLERS = _word_set("value metrics metric lm epoch avg average mean total global")


@cache
def words_of(name: str) -> tuple[str, ...]:
    """Split a name in lower case, so that `valLoss/top1` gives val, loss, top and 1."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).lower()
    spaced = re.sub(rf"(?<![a-z])({SPLIT_WORD})(?=loss|acc|ppl)", r"\1 ", spaced)  # `valloss`
    spaced = re.sub(r"cross.?entropy", "crossentropy", spaced)
    spaced = re.sub(r"(?<![a-z])f1(.?score)?", "fscore", spaced)
    return tuple(re.findall(r"[a-z]+|\d+", spaced))


def split_of(name: str) -> str | None:
    """Return the data that a name mentions. `train/val_loss` is of the validation data."""
    splits = {SPLIT_BY_WORD.get(word) for word in words_of(name)}
    return next((split for split in (TEST, VALIDATION, TRAINING) if split in splits), None)


def without_split(name: str) -> str:
    """Return `loss` for `loss train`."""
    return " ".join(word for word in words_of(name) if word not in SPLIT_BY_WORD)


@cache
def _subject(name: str) -> frozenset[str]:
    """Return the words of a name, without its split and without fillers such as `avg`."""
    return frozenset(words_of(name)) - _FILLERS - set(SPLIT_BY_WORD)


def meaning(name: str) -> tuple[str, frozenset[str]]:
    """Return what two spellings of one metric, such as `eval_loss` and `Loss/val`, share."""
    return _split_or_training(name), _subject(name)


def _split_or_training(name: str) -> str:
    """Return the name's split. A name that mentions none is of the training data."""
    return split_of(name) or TRAINING


def direction(name: str) -> Direction | None:
    """Return which way is better, or None unless the name is that of a well-known metric."""
    subject = _subject(name)
    if subject & _DERIVED:
        return None
    is_lower = bool(subject & _LOWER)
    is_higher = bool(subject & _HIGHER)
    if is_lower and is_higher:  # `dice_loss` and `top1_error` are clear, and `acc_ppl` is not
        return "lower" if subject & {"loss", "err", "error"} else None
    if is_lower:
        return "lower"
    return "higher" if is_higher else None


def is_whole_loss(name: str) -> bool:
    """Whether the name is that of the loss itself, as `val/loss` is and `val/box_loss` is not."""
    subject = _subject(name)
    return bool(subject) and subject <= _LOSSES


def is_loss_of(name: str, split: str) -> bool:
    """Whether the name is of a loss on this split, but not of its best value or an extra term."""
    subject = _subject(name)
    return (
        split_of(name) == split and bool(subject & _LOSSES) and not subject & (_DERIVED | _PARTIAL)
    )


def find_spelling(wanted: str, names: Collection[str]) -> str | None:
    """Return `wanted` if it is among `names`, or else the shortest name with the same meaning."""
    if wanted in names:
        return wanted
    matches = [name for name in names if words_of(name) == words_of(wanted)]
    if not matches and _subject(wanted):
        matches = [name for name in names if meaning(name) == meaning(wanted)]
    return _shortest(matches) if matches else None


def _shortest(names: Collection[str]) -> str:
    """Choose among several names with one meaning.

    The Trainer of transformers logs its curve as `loss`, and the curve's overall mean as
    `train_loss`. So the shortest name is taken.
    """
    return min(names, key=lambda name: (len(name), name))


def choose_metric(names: Collection[str]) -> str:
    """Return the loss, and a held-out one before a training loss. An unclear choice is refused."""
    known = [name for name in names if direction(name) and not _subject(name) & _PARTIAL]
    candidates = [name for name in known if _subject(name) & _LOSSES] or known
    if not candidates and UNNAMED in names:
        return UNNAMED

    for split in (VALIDATION, TEST, TRAINING):
        of_split = [name for name in candidates if _split_or_training(name) == split]
        if of_split:
            candidates = [name for name in of_split if is_whole_loss(name)] or of_split
            break
    if candidates and _split_or_training(candidates[0]) == TRAINING:
        # If the files may have a held-out loss after all, adding it makes the choice unclear.
        candidates = [*candidates, *filter(_may_be_held_out_loss, names)]
    if len({meaning(name) for name in candidates}) != 1:
        choices = listed(sorted(candidates or names), 12)
        raise RigError(f"Name the metric to judge with --metric. The files have {choices}.")
    return _shortest(candidates)


def _may_be_held_out_loss(name: str) -> bool:
    """Whether the name is like `val` or `val_ppl`, which a training loss must not stand in for."""
    if name.lower() == "vloss":  # which may also be a critic's value loss
        return True
    is_held_out = split_of(name) in (VALIDATION, TEST)
    return is_held_out and _subject(name) <= _RESCALED_LOSSES and "epoch" not in words_of(name)
