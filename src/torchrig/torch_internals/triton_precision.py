"""Makes Triton's `tl.dot` multiply float32 in full precision.

By default `tl.dot` uses TF32, whatever torch's own TF32 switch says.
"""

import importlib.util
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torchrig.torch_internals.lookup import private

_FEATURE = "Checking a Triton kernel in float32"
# Triton's cache on disk has this variable in its key. Triton accepts the value in upper or lower
# case, so upper case keeps our kernels apart even from those of a user who sets it to "ieee".
_VARIABLE = "TRITON_F32_DEFAULT"
_VALUE = "IEEE"


@contextmanager
def without_tf32() -> Iterator[None]:
    """Within this context, Triton's kernels are compiled anew, with no TF32 even on request.

    Kernels that run outside it are as they were.
    """
    if os.environ.get(_VARIABLE) == _VALUE or importlib.util.find_spec("triton") is None:
        yield
        return

    function_class = private("triton.runtime.jit.JITFunction", _FEATURE)
    semantic_class = private("triton.language.semantic.TritonSemantic", _FEATURE)
    launch = function_class.run
    parse_precision = semantic_class._str_to_dot_input_precision

    def parse_without_tf32(semantic: Any, precision: str) -> Any:
        return parse_precision(semantic, "ieee" if precision.lower() == "tf32" else precision)

    def launch_from_own_cache(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """Launch with a second cache in memory, since the usual one is not keyed by _VARIABLE."""
        if "caches_without_tf32" not in vars(kernel):
            kernel.caches_without_tf32 = defaultdict(kernel.create_binder)
        usual_caches = kernel.device_caches
        kernel.device_caches = kernel.caches_without_tf32
        try:
            return launch(kernel, *args, **kwargs)
        finally:
            kernel.device_caches = usual_caches

    knobs = private("triton.knobs.language", _FEATURE)
    with (
        knobs.scope(),
        mock.patch.object(semantic_class, "_str_to_dot_input_precision", parse_without_tf32),
        mock.patch.object(function_class, "run", launch_from_own_cache),
    ):
        knobs.fp32_default = _VALUE  # which sets the variable too
        yield
