"""Runs one recorded call alone, on the candidate or in float64."""
