"""Tensor parallelism: column- and row-parallel linear layers, by hand and with DTensor."""
