"""Reads each format of trace file into the one event model."""
