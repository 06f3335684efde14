"""What onnxruntime's CPU provider raises, in this library's terms."""

import re

import onnx_ir as ir

from ..errors import DtypeError


class RunError(DtypeError):
    """The graph fails on these inputs."""

    def __init__(self, node: ir.Node | None, reason: str) -> None:
        super().__init__(f"The ONNX graph does not run: {reason}.")
        self.node, self.reason = node, reason


def explained(error: Exception, node: ir.Node | None) -> DtypeError:
    if isinstance(error, DtypeError):
        return error
    text = " ".join(str(error).split())
    if re.search("NOT_IMPLEMENTED|not a registered function", text):
        return DtypeError(
            f"onnxruntime's CPU provider lacks an op of this graph, so true half rounding "
            f"cannot be simulated ({text[:300]}). Export with a decomposition for that op."
        )
    if guard := re.search(r"Name:'(.* was traced only for .*)' Status Message", text):
        return RunError(node, guard[1])
    return RunError(node, re.split(r"Status Message: |was false\. ", text)[-1][:300].rstrip("."))
