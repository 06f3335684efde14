"""python -m benchmarks.stripped_models: small transformers, lowered from files with no metadata."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from .lowered_files import without_metadata
from .measures import quiet, relative_error, show, stock_export
from .models import FirstOutput
from .published_files import first_output

TEXT = """bert roberta distilbert albert electra deberta-v2 mpnet modernbert gpt2 gpt_neox gptj opt
bloom falcon llama mistral qwen2 qwen3 gemma gemma2 phi phi3 olmo2 stablelm starcoder2 granite
cohere""".split()
IMAGES = "vit deit beit dinov2 clip_vision_model siglip_vision_model".split()
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
OPTIONAL_SIZES = {"intermediate_size": 128, "vocab_size": 200, "num_key_value_heads": 2}
OPTIONAL_SIZES |= {"head_dim": 16, "rotary_dim": 8, "image_size": 32, "patch_size": 8}
OPTIONAL_SIZES |= {"word_embed_proj_dim": 64, "pad_token_id": 0, "use_cache": False}


def inputs_of(name, batch, length):
    if name in IMAGES:
        return {"pixel_values": torch.randn(batch, 3, 32, 32)}
    mask = torch.arange(length) < torch.randint(4, length + 1, (batch, 1))
    return {"input_ids": torch.randint(3, 200, (batch, length)), "attention_mask": mask.long()}


def small_model(name):
    """The module, its arguments, and keyword arguments for an export call."""
    defaults = transformers.AutoConfig.for_model(name).to_dict()
    sizes = SIZES | {key: size for key, size in OPTIONAL_SIZES.items() if key in defaults}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    example = inputs_of(name, 2, 12)
    axes = dict.fromkeys(range(1 if name in IMAGES else 2), torch.export.Dim.DYNAMIC)
    options = {"dynamic_shapes": (axes,) * len(example)}
    return FirstOutput(model).eval(), (*example.values(),), options


def saved(name, path):
    model, args, options = small_model(name)
    names = ["pixel_values"] if name in IMAGES else ["input_ids", "attention_mask"]
    return without_metadata(stock_export(model, args, input_names=names, **options), path)


def lowered(name, folder):
    """Each error is with true rounding, against the original on onnxruntime."""
    path, samples = (
        saved(name, folder / "model.onnx"),
        [inputs_of(name, 2, 12), inputs_of(name, 3, 20)],
    )
    program = tdp.lower_precision(path, torch.float16, samples[:1], 1e-2, progress=False)
    runner, errors = StrictRunner(program.model), []
    for sample in samples:
        want = first_output(path, {key: x.numpy() for key, x in sample.items()})
        errors.append(relative_error(runner(*sample.values())[0], want))
    return name, *errors, f"{tdp.explain(program).lowering.matmul_share:.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TEXT, *IMAGES])
    quiet()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rows = [lowered(name, Path(folder)) for name in parser.parse_args().names]
    show(("model", "error", "at other sizes", "matmul in half"), rows)
    sys.exit(any(not row[1] <= 1e-2 for row in rows))


if __name__ == "__main__":
    main()
