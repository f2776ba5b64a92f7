"""Forecasts of step time and memory on GPUs that are not here. docs/forecast.md has the method.

`tracing` runs one training step on fake tensors. `step` turns that trace into arrays, and `sizing`
scales them to what one rank does under a parallel layout. `step_time` and `memory` turn those sizes
into seconds and bytes, at the rates in `machines` and `fitted`. `forecaster` does so for every
layout that is asked for, and `api` is the way in.
"""
