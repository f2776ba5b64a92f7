"""Where time and memory go: profiling a step, and explaining traces and memory snapshots."""
