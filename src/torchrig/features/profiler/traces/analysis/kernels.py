"""Classifies and shortens the names of GPU kernels."""

import re
from collections.abc import Sequence

# `gather`, `scatter` and `reduce` alone also name ordinary kernels, and so does `small_reduce`.
_COLLECTIVE = re.compile(
    r"^(nccl|rccl|msccl|hccl|hcom_|oneccl)|(?<!sm)all_?(reduce|gather)|reduce_?scatter"
    r"|all_?to_?all|all2all|cross_device_reduce|multimem_broadcast"
    r"|^(barrier|sync|wait_until|signal_wait_until)_on_stream_kernel"  # NVSHMEM
    r"|^Ep(Dispatch|Combine)|^moeA2A"  # MoRI and TensorRT-LLM
    r"|^(dispatch|combine)Kernel$|^a2a_(dispatch|combine)"  # Perplexity's
    r"|^k?userbuffers_",  # Transformer Engine
    re.IGNORECASE,
)
# DeepEP calls its kernels just `dispatch` and `combine`, so its namespaces must tell.
_COMMUNICATION_LIBRARY = re.compile(
    r"\b(deep_ep|intranode|internode|internode_ll|hybrid_ep|pplx|mscclpp|rocshmem)::|\bnvshmem"
    r"|\bsymmetric_memory::",
    re.IGNORECASE,
)
# Inductor names a fused kernel after all its sources, such as an all-gather that it copies from.
_FUSED = re.compile(r"triton_(poi|red|per|tem|for|spl)_")
_WRAPPER = re.compile(
    r"(elementwise|reduce|multi_tensor_apply)_kernel\w*$|^Kernel2?$|^device_kernel$"
)
_OPERATION = re.compile(r"\w*(?:Functor|functor|_kernel|_cuda|Ops?\b|cutlass_\d)\w*")
_GENERIC_FUNCTOR = re.compile(r"^(gpu_kernel|[AB]?(Unary|Binary)Functor|ReduceOp|func_wrapper)")


def is_collective(name: str, patterns: Sequence[re.Pattern[str]] = ()) -> bool:
    """Whether a kernel communicates.

    The user's `patterns` are searched in the whole name, and the built-in ones in the name without
    its arguments.
    """
    if any(pattern.search(name) for pattern in patterns):
        return True
    if _FUSED.match(name):
        return False
    return bool(
        _COLLECTIVE.search(_function_name(name))
        or _COMMUNICATION_LIBRARY.search(_qualified_name(name))
    )


def readable(name: str) -> str:
    """Strip a kernel's name of namespaces, templates and arguments.

    A generic wrapper keeps the name of the operation that it applies, as in
    `vectorized_elementwise_kernel<CUDAFunctor_add>`.
    """
    function = _function_name(name)
    if _WRAPPER.search(function):
        template_arguments = name.partition("<")[2][:2000]
        for operation in _OPERATION.findall(template_arguments):
            if not _GENERIC_FUNCTOR.match(operation):
                function = f"{function}<{operation}>"
                break
    return function if len(function) <= 80 else function[:79] + "…"


def _function_name(name: str) -> str:
    return _qualified_name(name).rpartition("::")[2] or name


def _demangle(name: str) -> str:
    """Demangles a name such as `_ZN7deep_ep8dispatchE...`, where each part follows its length."""
    parts = []
    rest = name.removeprefix("_ZN")
    while digits := re.match(r"\d{1,4}", rest):
        end = digits.end() + int(digits[0])
        parts.append(rest[digits.end() : end])
        rest = rest[end:]
    return "::".join(parts) or name


def _qualified_name(name: str) -> str:
    """Return the function with its namespaces, but no return type, templates or arguments."""
    if name.startswith("_ZN"):
        return _demangle(name)
    plain = name
    for brackets in (r"\([^()]*\)", r"<[^<>]*>"):
        for _ in range(30):  # levels of nesting
            plain, removed = re.subn(brackets, "", plain)
            if not removed:
                break
    is_signature = name.endswith((")", ">"))  # a return type may stand before the name
    return plain.rstrip().rpartition(" ")[2] if is_signature else plain
