"""The example call of `export`, and the names that it gives to the graph's interface."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..compat import onnx_exporter
from ..compat.trees import tree_leaves
from ..errors import warn
from ..exporter.call_record import CallRecord, readable_names
from ..fx.nodes import named_arguments, user_inputs


@dataclasses.dataclass(frozen=True)
class ExampleCall:
    args: Any
    kwargs: dict[str, Any] | None
    shapes: Any
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None

    def completed(self, model: Any, dynamic_axes: Mapping[str, Any] | None) -> "ExampleCall":
        """Returns the call with the shorthands of ``torch.onnx.export`` written out."""
        args, kwargs, shapes = self.args, self.kwargs, self.shapes
        inputs, outputs = self.input_names, self.output_names
        args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
        if onnx_exporter.has_own_examples(model) and not args and not kwargs:
            args, kwargs = model.example_arguments()
            inputs, outputs = inputs or model.input_names(), outputs or model.output_names()
            shapes = shapes or model.dynamic_shapes()
        if not kwargs and args and isinstance(args[-1], dict):
            args, kwargs = args[:-1], args[-1]
        if shapes is None and dynamic_axes is not None:
            # This passes the keywords by position, in the order of the signature.
            given = inspect.signature(model.forward).bind_partial(*args, **kwargs or {}).arguments
            own = [k for k, v in given.items() for leaf in tree_leaves(v) if torch.is_tensor(leaf)]
            inputs = inputs and _paired(own, inputs, kwargs or ())
            shapes, args, kwargs = onnx_exporter.dynamic_axes_to_shapes(
                model, args, kwargs, dynamic_axes, inputs, outputs
            )
        return ExampleCall(args, kwargs, shapes, inputs, outputs)

    def with_readable_names(self, captured: ExportedProgram) -> "ExampleCall":
        """Gives readable names to the inputs and outputs that the user has not named."""
        given = self.input_names or (), self.output_names or ()
        inputs, outputs = (
            [*own, *names[len(own) :]]
            for own, names in zip(given, readable_names(captured), strict=True)
        )
        return dataclasses.replace(self, input_names=inputs, output_names=outputs)

    def name_interface(self, program: ONNXProgram, captured: ExportedProgram) -> None:
        _, kwargs = named_arguments(captured, (node.name for node in user_inputs(captured)))
        keywords = {name: keyword for keyword, name in kwargs.items() if isinstance(name, str)}
        record, graph = CallRecord.of_model(program.model), program.model.graph
        assert record is not None
        buffers = [graph.inputs.pop() for _ in record.buffers]  # They have no place in the call.
        own = [keywords.get(str(v.name), str(v.name)) for v in program.model.graph.inputs]
        inputs = _paired(own, self.input_names or (), keywords.values())
        if swapped := [n for n, old in zip(inputs, own, strict=False) if n != old and n in own]:
            warn(
                f"input_names gives {swapped} to other inputs than the model's arguments of those "
                f"names, because it goes by position among {own}. Put the names in that order, or "
                "pass these inputs as kwargs."
            )
        shapes, called = self.shapes, captured.module_call_graph[0].signature
        order = (called and called.forward_arg_names) or ()
        if isinstance(shapes, Mapping) and shapes.keys() == set(order):
            shapes = {name: shapes[name] for name in order}  # The exporter goes by position.
        onnx_exporter.rename_onnx_interface(program, inputs, self.output_names, shapes)
        graph.inputs.extend(reversed(buffers))
        record.name_next_values(program.model, len(self.output_names or ()))


def _paired(own: Sequence[str], names: Sequence[str], keywords: Collection[str]) -> list[str]:
    """Returns a name for each input in turn.

    An input given by keyword gets that name, if it is listed.
    """
    kept = {name for name in names if name in keywords and own.count(name) == 1}
    if not kept or len(set(names)) < len(names):
        return list(names)
    others = (name for name in names if name not in kept)
    return [name if name in kept else next(others, name) for name in own]
