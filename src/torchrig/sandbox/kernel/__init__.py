"""The parts of Linux that the guard is built on, and that Python's library does not offer."""
