"""Reports each operator that a piece of code runs, forward and backward, to a callback."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchrig.torch_internals import autograd, dispatch

RunOperator = Callable[[Any, Any, dict[str, Any]], Any]  # (func, args, kwargs) to the result


class OperatorCall:
    """One call of an operator, which has just returned.

    The properties are computed on demand, and some read autograd's present state. So read them in
    the callback, and do not keep the call.
    """

    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.func = func
        self.args = args
        self.kwargs = kwargs
        self.result = result

    @property
    def name(self) -> str:
        """The name with no namespace, overload or outer underscores: `add` for aten.add_.Tensor."""
        return dispatch.operator_name(self.func)

    @property
    def inputs(self) -> list[Tensor]:
        return dispatch.tensors_in((self.args, self.kwargs))

    @property
    def outputs(self) -> list[Tensor]:
        return dispatch.tensors_in(self.result)

    @property
    def written(self) -> list[Tensor]:
        """The inputs that the operator changed in place."""
        names = dispatch.written_arguments(self.func)
        if not names:
            return []
        arguments = dispatch.named_arguments(self.func, self.args, self.kwargs)
        return dispatch.tensors_in([arguments.get(name) for name in names])

    @property
    def in_backward(self) -> bool:
        return autograd.is_in_backward()

    @property
    def forward_node(self) -> int:
        """The number of the newest autograd node.

        Several calls may report the same number. The first of them created that node.
        """
        return autograd.newest_node()

    @property
    def backward_node(self) -> int | None:
        """In backward, the `forward_node` of the call that this one differentiates."""
        return autograd.running_node()


class OperatorRecorder(dispatch.OperatorMode):
    """Within `with`, hands each operator call to `on_call`.

    `run_operator` runs the operators in torch's place, for a caller that must see the inputs first
    or that has no real tensors. With `eager`, compiled code runs eagerly, so that its operators are
    seen too.
    """

    def __init__(
        self,
        on_call: Callable[[OperatorCall], None],
        run_operator: RunOperator | None = None,
        *,
        eager: bool = False,
    ) -> None:
        self._on_call = on_call
        self._run_operator = run_operator
        self.eager = eager

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._run_operator:
            result = self._run_operator(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        self._on_call(OperatorCall(func, args, kwargs, result))
        return result
