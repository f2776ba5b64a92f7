"""`torchrig.compare` as an assertion, for pytest."""

from typing import Any

from torchrig.features.accuracy.api import compare
from torchrig.features.accuracy.diagnosis import Diagnosis


def assert_matches(
    reference: Any, candidate: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Diagnosis:
    """Raise AssertionError if `compare` finds a fault, or could not check all that it should."""
    __tracebackhide__ = True  # pytest then shows the caller's line
    diagnosis = compare(reference, candidate, inputs, *args, **kwargs)
    if not (diagnosis.ok and diagnosis.complete):
        raise AssertionError(str(diagnosis))
    return diagnosis
