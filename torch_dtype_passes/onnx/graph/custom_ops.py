"""Ops that no runtime knows by itself, and the user's functions that compute them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ...errors import InputError
from .contrib import full_name
from .metadata import describe_node
from .nodes import PYTHON_KERNEL

CustomOps = Mapping[str, Callable[..., Any]]
# In the meta of a custom node that has a function: it takes arrays, and returns a list of them.
USER_FUNCTION = "user_function"
_RUNTIME_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview", "com.microsoft", "com.ms.")


def is_custom(node: ir.Node, model: ir.Model) -> bool:
    if USER_FUNCTION in node.meta:
        return True
    if not node.domain:  # An engine's plugins are often in ONNX's own domain.
        return node.op_type.endswith("_TRT") or "plugin_version" in node.attributes
    is_known = node.op_identifier() in model.functions or PYTHON_KERNEL in node.meta
    return not is_known and not node.domain.startswith(_RUNTIME_DOMAINS)


def attach_functions(model: ir.Model, functions: CustomOps) -> None:
    """Gives each node its function. The model has no local functions, and is not the user's."""
    nodes: dict[str, list[ir.Node]] = {}
    for node in model.graph.all_nodes():
        nodes.setdefault(full_name(node.domain, node.op_type), []).append(node)
    for name, function in functions.items():
        if not callable(function):
            raise InputError(f"The custom op {name!r} got {function!r:.60}. Give it a function.")
        for node in nodes.get(name, ()):
            if node.graph is not model.graph:
                raise InputError(
                    f"The custom op {name!r} lies in a subgraph, at {describe_node(node)}, where "
                    "no function can stand in for it. Write it with standard ops there."
                )
            node.meta[USER_FUNCTION] = functools.partial(_call, function, node)


def _call(function: Callable[..., Any], node: ir.Node, *arrays: Any) -> list[np.ndarray]:
    name = full_name(node.domain, node.op_type)
    attributes = {key: _plain(attribute.value) for key, attribute in node.attributes.items()}
    try:
        returned = function(*arrays, **attributes)
        results = list(
            map(np.asarray, returned if isinstance(returned, tuple | list) else [returned])
        )
    except Exception as error:  # The user's own code, and so no bug of ours.
        raise InputError(
            f"The function for {name!r} raises {error!r}. It gets {len(arrays)} arrays by "
            f"position, and the attributes {list(attributes)} by name."
        ) from error
    if len(results) != len(node.outputs) or any(x.dtype.kind in "OSU" for x in results):
        raise InputError(
            f"The function for {name!r} returns {returned!r:.60}. Return an array for each of the "
            f"node's {len(node.outputs)} outputs."
        )
    return results


def _plain(attribute: Any) -> Any:
    return attribute.numpy() if isinstance(attribute, ir.TensorProtocol) else attribute
