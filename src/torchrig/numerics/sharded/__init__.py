"""The compare for a candidate that is spread over ranks."""
