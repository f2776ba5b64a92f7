"""Small tasks that a model with no data can really learn, generated from a seed.

A task is a function that is given a number of samples, and draws (inputs, targets) for that many.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from torchrig.models.language import LanguageModel
from torchrig.models.workload import Workload

Task = Callable[[int], tuple[Tensor, Tensor]]
# There are few enough words and classes that a few hundred steps meet each of them often.
_MAX_WORDS = 256
_CLASSES = 10
_SUCCESSOR_PROBABILITIES = (0.55, 0.25, 0.15, 0.05)  # so the lowest loss is about 1.11
# This share of the labels is random, since a loss of zero would hide every difference.
_WRONG_LABELS = 0.1


def task_for(work: Workload, seed: int) -> Task | None:
    """Return the task for a built-in, torchvision or timm model, or None if no task suits it."""
    generator = Generator().manual_seed(seed)
    if isinstance(work.module, LanguageModel):
        words = min(work.module.vocab, _MAX_WORDS)
        return markov_text(words, tokens=work.args[0].shape[1], generator=generator)
    if work.criterion is F.cross_entropy and work.args:
        return clusters(work.args[0].shape[1:], _CLASSES, generator, _WRONG_LABELS)
    if work.criterion is F.mse_loss:
        return shifted(work.args[0].shape[1:], generator)
    return None


def markov_text(words: int, tokens: int, generator: Generator) -> Task:
    """Predict the next word of a text in which each word has four possible successors."""
    successors = torch.randint(words, (words, len(_SUCCESSOR_PROBABILITIES)), generator=generator)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        probabilities = torch.tensor(_SUCCESSOR_PROBABILITIES).expand(tokens, -1)
        columns = [torch.randint(words, (count,), generator=generator)]  # each text's first word
        choices = torch.multinomial(probabilities, count, replacement=True, generator=generator)
        for choices_at_position in choices:  # (tokens, count)
            columns.append(successors[columns[-1], choices_at_position])
        return torch.stack(columns[:-1], dim=1), torch.stack(columns[1:], dim=1)

    return draw


def clusters(
    shape: Sequence[int], classes: int, generator: Generator, wrong_labels: float = 0.0
) -> Task:
    """Classify noisy points around one centre for each class. An image's centre has a colour."""
    centres = 0.25 * torch.randn(classes, *shape, generator=generator)
    if len(shape) == 3:  # (channels, height, width)
        centres += 0.25 * torch.randn(classes, shape[0], 1, 1, generator=generator)

    def draw(count: int) -> tuple[Tensor, Tensor]:
        labels = torch.randint(classes, (count,), generator=generator)
        points = centres[labels] + torch.randn(count, *shape, generator=generator)
        is_wrong = torch.rand(count, generator=generator) < wrong_labels
        random_labels = torch.randint(classes, (count,), generator=generator)
        return points, torch.where(is_wrong, random_labels, labels)

    return draw


def shifted(shape: Sequence[int], generator: Generator) -> Task:
    """The target is the input, squashed and moved by one place along its last dimension."""

    def draw(count: int) -> tuple[Tensor, Tensor]:
        inputs = torch.randn(count, *shape, generator=generator)
        return inputs, inputs.roll(1, -1).tanh()

    return draw
