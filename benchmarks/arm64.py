"""python -m benchmarks.arm64, after `make test-backends`: our word beside ARM64's real kernels."""

import argparse
import tempfile
from pathlib import Path

import torch

import torch_dtype_passes as tdp
from scripts.real_backends import ARM64, Arm64

from . import lowered_files, models, precision
from .measures import quiet, relative_error, show
from .published_files import first_output

TOLERANCES = dict.fromkeys((*models.PRETRAINED, *models.TINY, "resnet50"), 1e-2)
TOLERANCES |= {"minilm": 3e-3, "flan-t5-enc": 3e-3}


def lowered(name):
    """The program, its inputs and the float32 answer."""
    options = {"tolerance": TOLERANCES[name], "target": ARM64, "progress": False}
    if name != "resnet50":
        model, args, _ = models.build(name, "fp32")
        program = tdp.export(tdp.lower_precision(model, torch.float16, [args], **options))
        return program, [x.numpy() for x in args], precision.first_output(model, args)
    with tempfile.TemporaryDirectory() as folder:
        path, feeds = lowered_files.resnet50(Path(folder)), lowered_files.image_feeds()
        program = tdp.lower_precision(path, torch.float16, [feeds], **options)
        return program, feeds.values(), first_output(path, feeds)


def row_of(process, name):
    program, arrays, want = lowered(name)
    names, record = (
        (value.name for value in program.model.graph.inputs),
        tdp.explain(program).lowering,
    )
    process.open(program.model_proto.SerializeToString())
    real = relative_error(
        torch.from_numpy(process.run(dict(zip(names, arrays, strict=True)))[0]), want
    )
    shares = (f"{share:.1%}" for share in (record.weight_share, record.matmul_share))
    return name, record.tolerance, record.error, real, f"{record.error / real:.2f}", *shares


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TOLERANCES)
    quiet()
    with Arm64() as process:
        rows = [row_of(process, name) for name in parser.parse_args().names]
    show(
        ("model", "tolerance", "stated", "real", "ratio", "weights in half", "matmul in half"), rows
    )


if __name__ == "__main__":
    main()
