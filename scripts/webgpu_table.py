"""python -m scripts.webgpu_table, after `make test-backends`, inside `. .vulkan/env`.

It reads the provider's kernels. Then it runs them, and those of onnxruntime-web's default bundle,
to find the ones that are wrong or fail on either. That takes minutes, and no GPU.
"""

import contextlib
import importlib.metadata
import itertools
import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import onnxruntime_ep_webgpu as plugin

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.real.process import BackendError, BackendProcess
from torch_dtype_passes.targets.onnxruntime_webgpu.backend import FORMS
from torch_dtype_passes.targets.onnxruntime_webgpu.convolutions import state_kernel_shape

from .half_sweep import half_faults
from .onnxruntime_tables import DOMAINS, as_kernel
from .real_backends import FOLDER, WEBGPU, Shaders, Web
from .table_files import write_table

# A float32 example of each form: the shape of x, and a graph from it to y.
EXAMPLES = {
    ("BatchNormalization", "in training"): (
        [2, 1, 3],
        "y, m, v = BatchNormalization<training_mode=1>(x, one, one, one, one)",
    ),
    ("ConvTranspose", "in three dimensions"): ([1, 1, 2, 2, 2], "y = ConvTranspose(x, x)"),
    ("Conv", "in three dimensions"): ([1, 1, 2, 2, 2], "y = Conv(x, x)"),
    ("Conv", "with groups in three dimensions"): (
        [2, 1, 2, 2, 2],
        "a = Concat<axis=1>(x, x) y = Conv<group=2>(a, x)",
    ),
    ("Conv", "of 6, 9, 15, ... channels"): ([4, 6, 3, 3], "y = Conv<pads=[1, 1, 1, 1]>(x, x)"),
    ("Conv", "padded at the end only"): ([4, 4, 3], "y = Conv<pads=[0, 1]>(x, x)"),
    ("Conv", "with groups of this width"): (
        [10, 1, 2, 2],
        "a = Neg(x) b = Concat<axis=1>(x, a) y = Conv<group=2>(b, x)",
    ),
    ("ConvTranspose", "with groups of this width"): (
        [4, 1, 2, 2],
        "a = Transpose<perm=[1, 0, 2, 3]>(x) y = ConvTranspose<group=2>(a, x)",
    ),
    ("GridSample", "in three dimensions"): ([1, 2, 2, 2, 3], "y = GridSample(x, x)"),
    ("MaxPool", "with indices"): ([1, 1, 4, 4], "z, y = MaxPool<kernel_shape=[2, 2]>(x)"),
    ("Pad", "that wraps and crops"): ([5], 'y = Pad<mode="wrap">(x, pads)'),
    ("Resize", "with antialiasing"): (
        [1, 1, 4, 8],
        'y = Resize<mode="linear", antialias=1>(x, "", halved)',
    ),
    ("Slice", "that goes backwards from within"): ([5, 5], 'y = Slice(x, pads, ends, "", steps)'),
    ("Where", "of bools that broadcast"): (
        [3, 4],
        "a = Less(x, one) b = Less(halved, one) y = Where(a, b, a)",
    ),
}
CONSTANTS = """<float[1] one = {1}, int64[2] pads = {-2, 2}, float[4] halved = {1, 1, 0.5, 0.5},
    int64[2] ends = {0, 0}, int64[2] steps = {-1, -1}>"""


def kernels():
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    registry = onnxruntime.capi.onnxruntime_pybind11_state.get_registered_ep_kernel_defs
    return [as_kernel(k) for k in registry(plugin.get_ep_name()) if k.domain in DOMAINS]


def agrees(process, cpu, shape, nodes):
    text = f"g (float{shape} x) => (y) {CONSTANTS} {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]> {text}')
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    typed = onnx.shape_inference.infer_shapes(model)
    ir_model = ir.from_proto(typed)
    cpu.open(tdp.legalize(typed, cpu.name).model_proto.SerializeToString())
    (want,) = cpu.run(feeds)
    for node in (node for node in ir_model.graph if "Conv" in node.op_type):
        state_kernel_shape(node)
    with contextlib.suppress(BackendError):
        process.open(ir.to_proto(ir_model).SerializeToString())
        return np.allclose(process.run(feeds)[0], want, atol=1e-5)
    return False


def split_of(count):
    return [
        count
    ], f"{''.join(f'z{i}, ' for i in range(1, count))}y = Split<num_outputs={count}>(x)"


def main():
    with Shaders() as native, Web() as web, BackendProcess("onnxruntime-cpu") as cpu:

        def both_agree(example):
            return agrees(native, cpu, *example) and agrees(web, cpu, *example)

        refused = [form for form in FORMS if not both_agree(EXAMPLES[form])]
        too_many = next(n for n in itertools.count(2) if not both_agree(split_of(n)))
        faults = zip(half_faults(native), half_faults(web), strict=True)
        wrong, failing = (sorted({*first, *second}) for first, second in faults)
    found = {"wrong_in_half": wrong, "fail_in_half": failing, "refused": refused}
    found["most_split_results"] = too_many - 1
    version = f"onnxruntime-ep-webgpu {importlib.metadata.version('onnxruntime-ep-webgpu')}"
    package = json.loads((FOLDER / "web/node_modules/onnxruntime-web/package.json").read_bytes())
    version += f", onnxruntime-web {package['version']}"
    write_table(WEBGPU, version, kernels(), found)


if __name__ == "__main__":
    main()
