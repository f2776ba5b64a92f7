"""Forecasts of step time and memory on GPUs that are not here. docs/forecast.md has the method."""
