"""What onnxruntime's CPU provider raises, in this library's terms."""

import re

import onnx_ir as ir

from ..errors import DtypeError
from ..onnx.graph.contrib import full_name


class RunError(DtypeError):
    """The graph fails on these inputs."""

    def __init__(self, node: ir.Node | None, reason: str) -> None:
        super().__init__(f"The ONNX graph does not run: {reason}.")
        self.node, self.reason = node, reason


def explained(error: Exception, node: ir.Node | None) -> DtypeError:
    if isinstance(error, DtypeError):
        return error
    text = " ".join(str(error).split())
    if custom := re.search(
        r"(\S*):(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)", text
    ):
        name = custom[3] or full_name(custom[1], custom[2])
        return DtypeError(
            f"onnxruntime cannot run the custom op {name}. Give a function that computes it, as "
            f"custom_ops={{{name!r}: function}} or --custom-op {name}=module:function."
        )
    if "NOT_IMPLEMENTED" in text:
        return DtypeError(
            f"onnxruntime's CPU provider lacks an op of this graph, so true half rounding "
            f"cannot be simulated ({text[:300]}). Export with a decomposition for that op."
        )
    if guard := re.search(r"Name:'(.* was traced only for .*)' Status Message", text):
        return RunError(node, guard[1])
    return RunError(node, re.split(r"Status Message: |was false\. ", text)[-1][:300].rstrip("."))
