"""Running a list of passes on a model."""

from collections.abc import Callable, Iterable

import onnx_ir as ir

# An onnx-ir pass, or a plain function that checks or edits the model in place.
Pass = Callable[[ir.Model], object]


def run_pipeline(passes: Iterable[Pass], model: ir.Model) -> None:
    """Runs the passes in order.

    Unlike onnx-ir's ``Sequential``, this lets a pass's own error reach the user unwrapped.
    """
    for step in passes:
        step(model)


class Repeat(ir.passes.InPlacePass):
    """Runs ``first``, and then the others, for as long as ``first`` changes the model."""

    def __init__(self, first: ir.passes.PassBase, *others: Pass) -> None:
        super().__init__()
        self._first, self._others = first, others

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        modified = False
        while self._first(model).modified:
            run_pipeline(self._others, model)
            modified = True
        return ir.passes.PassResult(model, modified)
