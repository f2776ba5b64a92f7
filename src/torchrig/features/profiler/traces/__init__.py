"""Reads and explains profiler traces. It needs no torch, and imports nothing slow."""
