"""Builds TensorRT-RTX engines, which takes no GPU. Running one would."""

import functools

import onnx
import tensorrt_rtx_libs  # noqa: F401  # It loads the libraries that the bindings need.

# isort: split
import tensorrt_rtx_bindings as trt

VERSION = f"TensorRT-RTX {trt.__version__}"


class _Errors(trt.ILogger):
    def __init__(self):
        super().__init__()
        self.messages = []

    def log(self, severity, message):
        if int(severity) <= int(trt.ILogger.ERROR):
            self.messages.append(message)


@functools.cache
def _builder():
    errors = _Errors()
    return trt.Builder(errors), errors


def _parsed(model):
    """The network, its parser, which must outlive it, and the first error."""
    builder, errors = _builder()
    errors.messages.clear()
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, errors)
    is_parsed = parser.parse(model.SerializeToString())
    return network, parser, None if is_parsed else " ".join(str(parser.get_error(0)).split())


def keeps_dtype(dtype):
    """Whether the engine's input has the ONNX dtype, or at least its size."""
    x, y = (onnx.helper.make_tensor_value_info(name, dtype, [2]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", "x", "y")], "g", [x], [y])
    network, _, error = _parsed(onnx.helper.make_model(graph))
    itemsize = onnx.helper.tensor_dtype_to_np_dtype(dtype).itemsize
    return error is None and network.get_input(0).dtype.itemsize == itemsize


def build_error(model, shapes=(), architecture="SM89"):
    """Why no engine can be built from the ModelProto, or None.

    ``shapes`` lists, for each input, the shapes that a dynamic one must take.
    """
    network, _parser, error = _parsed(model)
    if error:
        return error
    builder, errors = _builder()
    config = builder.create_builder_config()
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(trt.ComputeCapability, architecture), 0)
    if shapes:
        profile = builder.create_optimization_profile()
        for index, given in enumerate(shapes):
            sizes = list(zip(*given, strict=True))
            smallest, largest = [*map(min, sizes)], [*map(max, sizes)]
            profile.set_shape(network.get_input(index).name, smallest, list(given[0]), largest)
        config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    return None if engine is not None else " ".join(errors.messages[:2]) or "the build failed"
