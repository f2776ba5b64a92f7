"""Computes figures and findings from the event model."""
