"""python -m benchmarks.published_files: files of other tools, through `legalize` and `explain`."""

import argparse
import functools
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import torch_dtype_passes as tdp
from torch_dtype_passes.backend_names import TARGETS

from .measures import quiet, relative_error, show

MINILM, KOKORO = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def text_feeds(seed=0):
    tokens = np.random.default_rng(seed).integers(1000, 20000, (2, 16))
    mask = np.arange(16) < np.array([[16], [9]])
    return {"input_ids": tokens, "attention_mask": mask * 1, "token_type_ids": tokens * 0}


def piper_feeds(seed=0):
    """Without its noise, so that two runs agree."""
    phonemes = np.random.default_rng(seed).integers(14, 40, (1, 24))
    return {"input": phonemes, "input_lengths": np.int64([24]), "scales": np.float32([0, 1, 0])}


def kokoro_feeds(seed=0):
    random = np.random.default_rng(seed)
    phonemes, style = np.pad(random.integers(43, 69, 12), 1)[None], random.normal(0, 0.1, (1, 256))
    return {"input_ids": phonemes, "style": style.astype("f"), "speed": np.float32([1])}


def optimized(folder, half=False):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(hf_hub_download(MINILM, "onnx/model.onnx"), "bert", 12, 384)
    if half:
        model.convert_float_to_float16(keep_io_types=True)
    onnx.save(model.model, path := folder / "model.onnx")
    return path


def converted(folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
    onnx.save(convert_float_to_float16(model, keep_io_types=True), path := folder / "model.onnx")
    return path


def in_four_bits(folder, as_qdq=False):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(hf_hub_download(MINILM, "onnx/model.onnx"))
    if as_qdq:  # The quantizer raises the opset's number, and converts no op.
        model = onnx.version_converter.convert_version(model, 21)
    form = QuantFormat.QDQ if as_qdq else QuantFormat.QOperator
    quantizer = MatMulNBitsQuantizer(model, block_size=64, is_symmetric=True, quant_format=form)
    quantizer.process()
    onnx.save(quantizer.model.model, path := folder / "model.onnx")
    return path


def published(*where):
    return lambda folder: hf_hub_download(*where)


FILES = {
    "minilm": (published(MINILM, "onnx/model.onnx"), text_feeds),
    "minilm-int8": (published(MINILM, "onnx/model_quantized.onnx"), text_feeds),
    "minilm-optimized": (optimized, text_feeds),
    "minilm-optimized-half": (functools.partial(optimized, half=True), text_feeds),
    "minilm-half": (converted, text_feeds),
    "minilm-4-bit": (in_four_bits, text_feeds),
    "minilm-4-bit-qdq": (functools.partial(in_four_bits, as_qdq=True), text_feeds),
    "piper": (published(*PIPER), piper_feeds),
    "kokoro": (published(KOKORO, "onnx/model.onnx"), kokoro_feeds),
    "kokoro-int8": (published(KOKORO, "onnx/model_quantized.onnx"), kokoro_feeds),
}


def first_output(model, feeds):
    """Without fusions, which go by the shapes that a file stores, and quantize activations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return torch.from_numpy(onnxruntime.InferenceSession(model, options).run(None, feeds)[0])


def outcome(path, target, feeds, want):
    """The distance from the original's output on onnxruntime, or why the file is refused."""
    try:
        program = tdp.legalize(path, target)
    except tdp.DtypeError as error:
        return f"refused: {error!s:.190}"
    assert "unlabelled" not in tdp.explain(program).by_reason
    got = first_output(program.model_proto.SerializeToString(), feeds)
    return relative_error(got, want) if got.shape == want.shape else math.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FILES))
    quiet()
    faults = 0
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            make, feeds = FILES[name][0], FILES[name][1]()
            want = first_output(path := make(Path(folder)), feeds)
            rows = [(target, outcome(path, target, feeds, want)) for target in TARGETS]
            show((name, tdp.explain(path).headline), rows)
        faults += sum(not (isinstance(found, str) or found < 1e-5) for _, found in rows)
    print(f"{faults} faults")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
