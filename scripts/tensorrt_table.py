"""python -m scripts.tensorrt_table, with the `tensorrt` extra. It takes minutes, and no GPU.

For each op it takes a node from ONNX's own test cases, and builds an engine of it in each dtype.
"""

import collections
import itertools
import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from rich.progress import track

from torch_dtype_passes.onnx.legalization.backend import NEWEST_OPSET

from .table_files import write_table
from .tensorrt_builder import VERSION, build_error, keeps_dtype
from .tensorrt_forms import contrib_kernels, quantizing_kernels

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float double float8e4m3fn".split()
# The attribute that gives these ops' results their dtype.
NAMES_ITS_DTYPE = {"Cast": "to", "ConstantOfShape": "value"} | dict.fromkeys(
    ("EyeLike", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), "dtype"
)
# Where ONNX has no test case, or none with options that TensorRT takes.
OWN_EXAMPLES = {
    "GlobalLpPool": [np.ones((1, 2, 3, 3), np.float32)],
    "Scatter": [np.ones(4, np.float32), np.int64([1]), np.float32([2])],
    "Upsample": [np.ones((1, 1, 2, 2), np.float32), np.float32([1, 1, 2, 2])],
    "RandomNormalLike": [np.ones(4, np.float32)],
    "RandomUniformLike": [np.ones(4, np.float32)],
    "RandomNormal": [],
    "RandomUniform": [],
}


def code_of(dtype):
    return getattr(TensorProto, dtype.upper())


def examples():
    """For each op, nodes with the arrays of their inputs."""
    found = collections.defaultdict(list)
    for op, arrays in OWN_EXAMPLES.items():
        options = {} if arrays else {"shape": [4]}
        inputs = [f"x{i}" for i in range(len(arrays))]
        found[op].append((helper.make_node(op, inputs, ["y"], **options), arrays))
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    for case in cases:
        (node, *others), given = case.model.graph.node, case.data_sets[0][0]
        arrays = [numpy_helper.to_array(a) if isinstance(a, TensorProto) else a for a in given]
        is_plain = all(isinstance(a, np.ndarray | np.generic) and a.size for a in arrays)
        has_body = any(attribute.type == attribute.GRAPH for attribute in node.attribute)
        if is_plain and not (others or node.domain or has_body or "uantize" in node.op_type):
            found[node.op_type].append((node, arrays))
    return found


def generations(op):
    """The op's schemas, newest first, joined for as long as their type parameters agree."""

    def parameters(schema):
        names = {constraint.type_param_str for constraint in schema.type_constraints}
        return [
            p.type_str for p in (*schema.inputs[:3], *schema.outputs[:1]) if p.type_str in names
        ]

    opsets = [opset for opset in range(NEWEST_OPSET, 6, -1) if onnx.defs.has(op, opset)]
    schemas = [onnx.defs.get_schema(op, opset) for opset in opsets]
    current = (schema for schema in schemas if not schema.deprecated)
    return [list(group) for _, group in itertools.groupby(current, parameters)]


def parameter_of(schema, index):
    return schema.inputs[min(index, len(schema.inputs) - 1)].type_str


def bindings(schema, node, arrays, dtypes):
    """Each way to type the node's data. Its indices, axes and the like stay as they are."""
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    present = [index for index, name in enumerate(node.input) if name]
    varied = [
        parameter_of(schema, index)
        for index, array in zip(present, arrays, strict=True)
        if index == 0 or array.dtype.kind == "f" or node.op_type == "Where"
    ]
    varied += [schema.outputs[0].type_str] * (node.op_type in NAMES_ITS_DTYPE)
    choices = {
        n: [d for d in dtypes if f"tensor({d})" in allowed[n]] for n in varied if n in allowed
    }
    return [
        dict(zip(choices, chosen, strict=True)) for chosen in itertools.product(*choices.values())
    ]


def probe(schema, node, arrays, binding, fed):
    """A model of the one node, whose first ``fed`` inputs are no constants. None if invalid."""
    names = [(index, name) for index, name in enumerate(node.input) if name]
    inputs, constants = [], []
    for (index, name), array in zip(names, arrays, strict=True):
        if dtype := binding.get(parameter_of(schema, index)):
            array = array.astype(helper.tensor_dtype_to_np_dtype(code_of(dtype)))
        tensor = numpy_helper.from_array(np.asarray(array), name)
        info = helper.make_tensor_value_info(name, tensor.data_type, array.shape)
        inputs.append(info) if index < fed else constants.append(tensor)
    options = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if attribute := NAMES_ITS_DTYPE.get(node.op_type):
        code = code_of(binding[schema.outputs[0].type_str])
        options[attribute] = (
            helper.make_tensor("", code, [1], [1]) if attribute == "value" else code
        )
    results = node.output[: max(schema.min_output, 1)] if node.op_type != "Split" else node.output
    node = helper.make_node(node.op_type, node.input, [name or "y" for name in results], **options)
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "probe", inputs, outputs, constants)
    opset = max(schema.since_version, 7)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    try:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = 10, {"": opset}
        onnx.checker.check_node(node, context)
        return onnx.shape_inference.infer_shapes(model, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None


def built_bindings(schema, nodes, dtypes):
    """Those of the first example that builds at all. None if no example fits the schema."""
    built = None
    # With every input constant the builder may only fold the op, so that is for sizes alone.
    most_fed = 0 if schema.name.endswith(("ConstantOfShape", "Range", "Window")) else 1
    for node, arrays in (example for example in nodes if len(example[1]) <= schema.max_input):
        for binding in bindings(schema, node, arrays, dtypes):
            if model := probe(schema, node, arrays, binding, most_fed):
                built = (built or []) + [binding] * (build_error(model) is None)
        if built:
            break
    return built


def kernels_of(op, nodes, dtypes):
    built = None
    for schemas in generations(op):
        found = built_bindings(schemas[0], nodes, dtypes)
        built = built if found is None else found  # The parser goes by an op's name alone.
        versions = schemas[-1].since_version, schemas[0].since_version
        for binding in built or ():
            yield op, *versions, {name: {dtype} for name, dtype in binding.items()}


def main():
    dtypes = [dtype for dtype in DTYPES if keeps_dtype(code_of(dtype))]
    ops = track(sorted(examples().items()), "Building")
    kernels = [kernel for op, nodes in ops for kernel in kernels_of(op, nodes, dtypes)]
    write_table("tensorrt-rtx", VERSION, [*kernels, *quantizing_kernels(), *contrib_kernels()])


if __name__ == "__main__":
    main()
