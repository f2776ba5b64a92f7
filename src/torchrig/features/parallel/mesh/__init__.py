"""Data, tensor, expert and context parallelism, alone or together on a mesh of ranks."""
