"""Gives each call a verdict: its error against float64, over what rounding explains."""
