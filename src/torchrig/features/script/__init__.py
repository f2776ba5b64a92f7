"""Measures a user's own training script, unchanged, through hooks inside its processes."""
