"""Runs a whole model once, and records the tensors of every module call."""
