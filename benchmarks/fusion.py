"""python -m benchmarks.fusion: what optimizers make of our half graphs, and of plain ones."""

import argparse
import copy

import onnx_ir as ir
import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.files.normalize import infer_shapes
from torch_dtype_passes.onnx.graph.metadata import store_example_sizes

from . import models, precision
from .measures import quiet, show, stock_export
from .optimizers import KINDS, OPTIMIZERS, census, converted_plainly, is_as_good
from .stripped_models import IMAGES, TEXT, small_model

HALF = torch.float16


def build(name):
    """The module, its arguments, the options of its export, and the tolerance."""
    torch.manual_seed(0)
    if name not in precision.TOLERANCES:
        return *small_model(name), 1e-2
    if name in models.DYNAMIC:
        return *models.build(name, "fp32", dynamic=True), precision.TOLERANCES[name]
    return *precision.build(name)[:2], {}, precision.TOLERANCES[name]


def cast_bytes(proto, args):
    model = ir.from_proto(proto)
    infer_shapes(model)
    pairs = zip(model.graph.inputs, args, strict=True)
    store_example_sizes(
        model, (axis for v, x in pairs for axis in zip(v.shape, x.shape, strict=True))
    )
    return tdp.explain(model).bytes


def censuses(proto):
    """One for each optimizer, or None where it raises."""
    for optimizer in OPTIMIZERS.values():
        try:
            yield census(optimizer(proto))
        except Exception:
            yield None


def cell(ours, plain):
    def words(found):
        return f"{found['nodes']}, {sum(found[kind] for kind in KINDS)}" if found else "fails"

    is_worse = plain and not (ours and is_as_good(ours, plain))
    return f"{words(ours)} / {words(plain)}" + " WORSE" * bool(is_worse)


def rows_of(name):
    model, args, options, tolerance = build(name)
    half = (
        copy.deepcopy(model).half(),
        tuple(x.half() if x.is_floating_point() else x for x in args),
    )
    wide = stock_export(model, args, **options).model_proto
    feeds = {value.name: x for value, x in zip(wide.graph.input, args, strict=True)}
    plain = converted_plainly(wide)
    lowered = tdp.lower_precision(model, HALF, [args], tolerance, progress=False, **options)
    as_file = tdp.lower_precision(wide, HALF, [feeds], tolerance, progress=False)
    meets = "yes" if precision.error_of(plain, model, args) <= tolerance else "no"
    for peer, is_right, ours in (
        (stock_export(*half, **options).model_proto, "", {"export": tdp.export(*half, **options)}),
        (plain, meets, {"lowered module": tdp.export(lowered), "lowered file": as_file}),
    ):
        theirs = list(censuses(peer))
        for way, program in ours.items():
            cells = map(cell, censuses(proto := program.model_proto), theirs)
            moved = f"{cast_bytes(proto, args):,} / {cast_bytes(peer, args):,}"
            yield name, way, *cells, moved, is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*TEXT, *IMAGES, *precision.TOLERANCES])
    quiet()
    with torch.no_grad():
        rows = [row for name in parser.parse_args().names for row in rows_of(name)]
    print("Each cell has the nodes and the fused kernels, as ours / the plain graph's.")
    show(("model", "ours", *OPTIMIZERS, "bytes that casts move", "plain is right"), rows)
    judged = [cell for row in rows if row[-1] != "no" for cell in row[2:-2]]
    print(f"{sum('WORSE' in cell for cell in judged)} of {len(judged)} are worse.")


if __name__ == "__main__":
    main()
