"""Explains CUDA memory snapshots, without torch. See docs/memory.md."""
