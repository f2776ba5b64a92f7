"""Stored results, as records and as DataFrames."""
