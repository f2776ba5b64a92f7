"""The compare for a candidate with other module names and another nesting."""
