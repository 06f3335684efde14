"""The schemas of the ops that runtimes add to ONNX's own. `scripts/` writes their table."""

import functools
import json
from importlib import resources
from typing import Any

import onnx
from onnx.defs import OpSchema

# How the table marks a parameter that may be left out or repeated.
_OPTIONS = {
    "?": OpSchema.FormalParameterOption.Optional,
    "*": OpSchema.FormalParameterOption.Variadic,
}


def full_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def is_in_onnx(domain: str, op_type: str, opset: int) -> bool:
    """Whether ONNX defines it at this opset. LayerNormalization is a contrib op before 17."""
    return not domain and onnx.defs.has(op_type, opset)


@functools.cache
def _table() -> Any:
    return json.loads((resources.files(__package__) / "contrib_ops.json").read_bytes())["ops"]


def contrib_schema(domain: str, op_type: str) -> OpSchema | None:
    """Builds a contrib op's schema from the table.

    It has operands, results and dtypes, but no attributes and no shape inference.
    """
    if (row := _table().get(full_name(domain, op_type))) is None:
        return None
    inputs, outputs, dtypes = row
    constraints = [
        (name, [f"tensor({dtype})" for dtype in words.split()], "")
        for name, words in dtypes.items()
    ]
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=_parameters(inputs, "x"),
        outputs=_parameters(outputs, "y"),
        type_constraints=constraints,
    )


def _parameters(words: str, prefix: str) -> list[OpSchema.FormalParameter]:
    single = OpSchema.FormalParameterOption.Single
    return [
        OpSchema.FormalParameter(
            f"{prefix}{position}", word.rstrip("?*"), param_option=_OPTIONS.get(word[-1], single)
        )
        for position, word in enumerate(words.split())
    ]
