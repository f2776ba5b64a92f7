"""Loss curves over seeds: reading them, and the verdict on whether two trainings differ."""
