"""The measuring engine behind `torchrig.measure` and `ctx.measure`."""
