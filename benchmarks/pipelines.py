"""python -m benchmarks.pipelines: the two examples of whole pipelines, beside `model.half()`."""

import functools
import runpy
from pathlib import Path

import onnxruntime
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.sources.capture import captured
from torch_dtype_passes.samples.calls import numbered

from .measures import median_seconds, quiet, relative_error, show

EXAMPLES = Path(__file__).parent.parent / "examples"


def share_in_half(*programs):
    return " and ".join(f"{tdp.explain(p).lowering.matmul_share:.1%}" for p in programs)


def decoding_step(decoder, half_file, steps):
    """Through `Session`, over onnxruntime's own time on the float32 file."""
    found = captured(decoder, list(numbered(steps)), numbered(steps[-1:]), None)
    exact = tdp.export(found.program, readable_names=True).model_proto
    (_, (_, kwargs)), session = next(found.samples), tdp.Session(half_file)
    arrays = (
        leaf.numpy() for leaf in torch.utils._pytree.tree_leaves(kwargs) if torch.is_tensor(leaf)
    )
    feeds = dict(zip((value.name for value in session.get_inputs()), arrays, strict=True))
    sessions = session, onnxruntime.InferenceSession(exact.SerializeToString())
    ours, theirs = median_seconds([functools.partial(s.run, None, feeds) for s in sessions], 41)
    return ours / theirs


def text():
    example = runpy.run_path(str(EXAMPLES / "flan_t5.py"))
    model, files = example["model"], (example["encoder"], example["decoder"])
    ratio = decoding_step(model.decoder, files[1], example["steps"])
    model.half()

    def same(batches):
        pairs = zip(batches, example["in_float32"], strict=True)
        return sum(a == b for pair in pairs for a, b in zip(*pair, strict=True))

    rows = [("lowered", same(example["in_half"]), share_in_half(*files))]
    rows += [("model.half()", same(example["write"]()), "")]
    show(("flan-t5-small", "of 8 texts, the same", "matmul in half"), rows)
    print(f"A decoding step through Session takes {ratio:.1f} times as long.\n")


def image():
    example = runpy.run_path(str(EXAMPLES / "diffusion.py"))
    unet, vae, paint = (example[name] for name in ("unet", "vae", "paint"))
    files, wants = (example["half_unet"], example["half_vae"]), [example["in_float32"], paint(1)]
    with tdp.substitute(unet, files[0]), tdp.substitute(vae.decode, files[1]):
        ours = [relative_error(paint(seed), want) for seed, want in enumerate(wants)]
    for part in (unet.half(), vae.half().post_quant_conv):
        part.register_forward_pre_hook(lambda _, args: (args[0].half(), *args[1:]))
    plain = [relative_error(paint(seed), want) for seed, want in enumerate(wants)]
    rows = [("lowered", *ours, share_in_half(*files)), ("model.half()", *plain, "")]
    show(("UNet and VAE", "the image's error", "with another seed", "matmul in half"), rows)


if __name__ == "__main__":
    quiet()
    text()
    image()
