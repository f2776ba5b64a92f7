"""Bus bandwidth as nccl-tests defines it."""


def bus_factor(operation: str, ranks: int) -> float:
    """Return the factor that turns a collective's size over its time into the rate on one link.

    `operation` may have any spelling, such as `all_reduce` or `ncclAllReduce`.
    """
    name = operation.lower().replace("_", "")
    share_from_other_ranks = (ranks - 1) / ranks
    if "allreduce" in name:  # a reduce-scatter and then an all-gather
        return 2 * share_from_other_ranks
    if any(word in name for word in ("gather", "scatter", "alltoall")):
        return share_from_other_ranks
    return 1
