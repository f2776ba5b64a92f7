"""The procedures that experiments are written in. Each is given `ctx`, and records its rows."""
