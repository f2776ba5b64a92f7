"""Each command against the baseline in speed, memory and quality, which opens a report."""
