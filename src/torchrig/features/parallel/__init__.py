"""Parallel strategies: a folder for each kind, and the one runner that checks and times them."""
