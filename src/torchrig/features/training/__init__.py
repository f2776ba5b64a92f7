"""One device's training step and inference: variants, tuned settings and the batch search."""
