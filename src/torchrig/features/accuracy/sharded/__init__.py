"""The compare for a candidate that is sharded or replicated over ranks."""
