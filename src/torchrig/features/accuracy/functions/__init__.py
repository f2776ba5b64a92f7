"""The compare for two functions: on the example, and on the inputs that tend to break kernels."""
