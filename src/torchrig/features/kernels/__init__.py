"""The `kernels` experiment: checks functions against their reference, and then times them."""
