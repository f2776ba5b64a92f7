"""A device's matmul rate and error in each precision, its peak rate and its memory bandwidth."""
