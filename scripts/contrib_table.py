"""python -m scripts.contrib_table: the schemas of onnxruntime's own ops, as `contrib_ops.json`."""

import json
from pathlib import Path

import onnx
import onnxruntime

from torch_dtype_passes.onnx.graph import contrib
from torch_dtype_passes.onnx.graph.contrib import full_name

from .onnxruntime_tables import DOMAINS

MARKS = {"Single": "", "Optional": "?", "Variadic": "*"}


def row_of(schema):
    inputs, outputs = (
        " ".join(p.typeStr + MARKS[p.option.name] for p in parameters)
        for parameters in (schema.inputs, schema.outputs)
    )
    dtypes = {
        c.type_param_str: " ".join(t[7:-1] for t in c.allowed_type_strs if t.startswith("tensor("))
        for c in schema.type_constraints
    }
    return [inputs, outputs, dtypes]


def main():
    schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    rows = {
        full_name(schema.domain, schema.name): row_of(schema)
        for schema in schemas
        if schema.domain in DOMAINS and schema.since_version == 1
        if schema.domain or not onnx.defs.has(schema.name, 1)
    }
    # An op of sparse tensors is left to be a custom op.
    lines = [
        f'"{op}": {json.dumps(row)}' for op, row in sorted(rows.items()) if all(row[2].values())
    ]
    head = f'"version": "onnxruntime {onnxruntime.__version__}"'
    text = f'{{{head}, "ops": {{\n' + ",\n".join(lines) + "\n}}\n"
    Path(contrib.__file__).with_name("contrib_ops.json").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
