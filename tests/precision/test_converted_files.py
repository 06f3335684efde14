"""Half files that a converter left broken, and quantized ones."""

import broken_conversions
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import normal, on_onnxruntime, parse_graph, relative_error, shell
from onnxconverter_common.float16 import convert_float_to_float16
from onnxruntime.quantization import quantize_dynamic

import torch_dtype_passes as tdp

LAYERS = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }"


def interface_of(proto):
    return [*proto.graph.input, *proto.graph.output]


@pytest.mark.filterwarnings("ignore:the float32 number")
@pytest.mark.parametrize("keeps_io", [True, False])
@pytest.mark.parametrize("kind", broken_conversions.KINDS)
def test_an_unloadable_conversion_is_repaired(kind, keeps_io):
    original, feeds = broken_conversions.original(kind), broken_conversions.feeds
    broken = convert_float_to_float16(broken_conversions.original(kind), keep_io_types=keeps_io)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime.InferenceSession(broken.SerializeToString())
    repaired = tdp.lower_precision(broken, torch.float16, [feeds(0), feeds(0, False)]).model_proto
    assert interface_of(repaired) == interface_of(broken)
    other = feeds(1) | {"x": feeds(1)["x"].astype("f" if keeps_io else "e")}
    got, want = on_onnxruntime(repaired, **other)[0], on_onnxruntime(original, **feeds(1))[0]
    assert relative_error(torch.tensor(got), torch.tensor(want)) < 1e-2


def test_other_commands_name_the_files_own_values_and_the_repair():
    text = """g (float16[4,8] x, bool[4,8] mask) => (float16[4,8] y) <float16[4,8] m> {
        m = Cast<to=1>(mask) y = Mul(x, m) }"""
    with pytest.raises(tdp.DtypeError, match=r"'m' is float32 where float16.*lower_precision"):
        tdp.legalize(parse_graph(text), "onnx")
    assert "lower_precision" in tdp.verify(model := parse_graph(text), model).remedy.text


def test_a_clamped_weight_is_named():
    text = """g (float[1,4,8] x) => (float[1,4,8] y) {{ a = Cast<to={}>(x)
        [norm] b = BatchNormalization(a, one, zero, zero, variance) c = MatMul(b, w)
        [gate] d = Sigmoid(c) [leave] y = Cast<to=1>(d) }}"""
    weights = {"one": np.ones(4, "f"), "zero": np.zeros(4, "f"), "w": normal(8, 8)}
    halves = {name: np.float16(weight) for name, weight in weights.items()}
    model = parse_graph(text.format(1), variance=np.float32([1e6, 1, 9e5, 1]), **weights)
    half = parse_graph(text.format(10), variance=np.float16([1e4, 1, 1e4, 1]), **halves)
    samples = [normal(1, 4, 8) * np.float32([1e3, 1, 1e3, 1])[:, None]]
    verdict = tdp.verify(model, half, samples=samples)
    assert verdict.first_divergence.node == "norm" and "'variance'" in verdict.remedy.text
    assert "gate" in {layer.module for layer in verdict.layers}
    with pytest.warns(UserWarning, match="'variance' ends at exactly 10000"):
        tdp.lower_precision(half, torch.float16, samples)


@pytest.fixture
def quantized(tmp_path):
    model = parse_graph(LAYERS, 17, 8, w=normal(64, 64) / 8, v=normal(64, 64, seed=1))
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "x.npz", x=normal(4, 64))

    def quantize(**options):
        quantize_dynamic(tmp_path / "model.onnx", tmp_path / "int8.onnx", **options)
        return tmp_path / "int8.onnx"

    return quantize


def test_verify_names_quantization(quantized, tmp_path):
    verdict = tdp.verify(
        tmp_path / "model.onnx", quantized(), samples=[normal(4, 64)], tolerance=1e-3
    )
    assert not verdict.ok and verdict.remedy.text.startswith("Quantization is the difference")


@pytest.mark.filterwarnings("ignore:lower_precision runs nothing")
def test_lower_says_first_that_a_quantized_file_gains_nothing(quantized, tmp_path):
    result = shell(
        "lower", quantized(), "-o", tmp_path / "half.onnx", "--samples", tmp_path / "x.npz"
    )
    assert result.stdout.startswith("The result is no smaller and will be no faster")
    assert "of the weight bytes are quantized" in result.stdout
