"""The memory that one training step needs, beyond the weights and the optimizer's state."""

from torchrig.experiment import PEAK_MEMORY, Context, Trainer
from torchrig.params import Model


def run(ctx: Context, *, model: Model = "mlp") -> None:
    for work in ctx.models(model):
        trainer = Trainer([work.copy(ctx.device)], ctx.device)
        trainer.step()  # the first step creates the optimizer's state
        ctx.record(PEAK_MEMORY, ctx.peak_memory(trainer.step), model=work.name)
