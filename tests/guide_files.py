"""python guide_files.py: writes the files that the guides' commands start from."""

import re
from pathlib import Path

import numpy as np
import onnx

GUIDES = sorted((Path(__file__).parent.parent / "docs/guides").glob("*.md"))
_GRAPH = """<ir_version: 8, opset_import: ["": 14]> g ({0}[N, 16] x) => ({0}[N, 16] y) {{
    a = MatMul(x, w) s = Mul(a, a) m = ReduceMean<axes=[1]>(s) r = Sqrt(m) n = Div(a, r)
    y = MatMul(n, w) }}"""


def commands_of(guide):
    """Each with the exit code that the guide promises."""
    lines = re.findall(r"^torch-dtype-passes ([^#\n]*)(.*)", guide.read_text("utf-8"), re.MULTILINE)
    return [(command.split(), int("Fails" in comment)) for command, comment in lines]


def write_files():
    random = np.random.default_rng(0)
    weight = random.standard_normal((16, 16)) / 4
    for name, kind, dtype in (("model", "float", "f"), ("broken", "float16", "e")):
        model = onnx.parser.parse_model(_GRAPH.format(kind))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight.astype(dtype), "w"))
        onnx.save(model, f"{name}.onnx")
    for name in ("inputs", "other_inputs"):
        np.savez(name, x=random.standard_normal((64, 16), "f") * 400)
    (checks,) = re.findall(
        r"```py\n(.*?)```", "".join(g.read_text("utf-8") for g in GUIDES), re.DOTALL
    )
    Path("my_checks.py").write_text(checks, encoding="utf-8")


if __name__ == "__main__":
    write_files()
    for words, code in (commands[0] for commands in map(commands_of, GUIDES) if commands):
        print(code, *words)
