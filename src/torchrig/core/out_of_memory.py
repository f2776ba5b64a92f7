"""The messages by which torch and its libraries say that memory has run out."""

_MESSAGES = (
    "OutOfMemoryError",
    "out of memory",
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    # cuDNN and cuBLAS allocate outside torch's allocator, and raise errors of their own.
    "_STATUS_ALLOC_FAILED",
    "DEVICE_ALLOCATION_FAILED",
    "unable to find an engine",  # cuDNN, when no plan's workspace fits
)


def says_out_of_memory(message: str) -> bool:
    return any(known in message for known in _MESSAGES)
