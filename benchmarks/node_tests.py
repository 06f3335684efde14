"""python -m benchmarks.node_tests: ONNX's own node tests, through `legalize` for every target."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import sys
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from rich.progress import track

import torch_dtype_passes as tdp
from torch_dtype_passes.backend_names import TARGETS

from .measures import quiet, show

CPU = "onnxruntime-cpu"
OUTCOMES = ("right", "only valid", "refused", "wrong", "invalid", "does not build", "crash")
OLD_OPSETS = (7, 9, 11, 13)
# Here the builder wants a GPU, or the range of an input that is a size.
UNDECIDED = "cudaError|no optimization profile"
OTHER_DTYPES = ("float16", "float64", "int16", "int64")


@dataclasses.dataclass
class Test:
    name: str
    model: onnx.ModelProto
    feeds: dict
    answer: list | None  # None in another dtype, where an engine gives it.

    @functools.cached_property
    def witnesses(self):
        """The answer of each engine that runs the original. The reference must have it right."""
        found = {}
        for engine in (on_onnxruntime, on_the_reference):
            with contextlib.suppress(Exception):
                found[engine] = engine(self.model, self.feeds)
        self.answer = self.answer or next(iter(found.values()), None)
        if not agree(found.get(on_the_reference), self.answer):
            found.pop(on_the_reference, None)
        return found

    @functools.cached_property
    def is_random(self):
        ops = " ".join(node.op_type for node in self.model.graph.node)
        return bool(re.search("Random|Bernoulli", ops)) or "training_dropout" in self.name


def on_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def on_the_reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def agree(got, want):
    if isinstance(want, list) or want is None or got is None:
        are_lists = isinstance(got, list) and isinstance(want, list) and len(got) == len(want)
        return all(map(agree, got, want)) if are_lists else got is want
    got, want = np.asarray(got), np.asarray(want)
    if got.shape != want.shape or (got.dtype != want.dtype and want.dtype.kind not in "OU"):
        return False
    if "float" not in want.dtype.name:
        return bool((got == want).all())
    rtol = {"float16": 4e-3, "bfloat16": 3.2e-2}.get(want.dtype.name, 1e-3)
    got, want = got.astype(np.float64), want.astype(np.float64)
    # Where terms cancel, the error is one rounding of the largest.
    atol = (rtol if rtol > 1e-3 else 1e-7) * np.abs(want[np.isfinite(want)]).max(initial=1)
    return np.allclose(got, want, rtol, atol, equal_nan=True)


def as_array(data):
    if isinstance(data, list):
        return list(map(as_array, data))
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return None if data is None else np.asarray(data)


@functools.cache
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases()
    tests = []
    for case in cases:
        inputs, outputs = (as_array(list(data)) for data in case.data_sets[0])
        names = (value.name for value in case.model.graph.input)
        tests.append(Test(case.name, case.model, dict(zip(names, inputs, strict=False)), outputs))
    return tests


def is_valid(model):
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def with_constant_options(test):
    """As exporters write it: the axes, sizes and the like are no inputs."""
    model, feeds = onnx.ModelProto.FromString(test.model.SerializeToString()), dict(test.feeds)
    for value in list(model.graph.input)[1:]:
        array = feeds.get(value.name)
        if isinstance(array, np.ndarray) and array.ndim <= 1 and array.dtype.kind != "U":
            model.graph.initializer.append(
                numpy_helper.from_array(feeds.pop(value.name), value.name)
            )
            model.graph.input.remove(value)
    return dataclasses.replace(test, model=model, feeds=feeds)


def at_opset(test, opset):
    """Converted if ONNX can, and else only relabelled."""
    model = onnx.ModelProto.FromString(test.model.SerializeToString())
    try:
        model = onnx.version_converter.convert_version(model, opset)
    except Exception:
        model.opset_import[0].version = opset
    model.ir_version = 6
    return Test(f"{test.name} at opset {opset}", model, test.feeds, test.answer)


def in_dtype(test, dtype):
    def converted(array):
        is_float = isinstance(array, np.ndarray) and array.dtype == np.float32
        return (array * (1 if "float" in dtype else 9)).astype(dtype) if is_float else array

    model = ir.from_proto(test.model)
    for value in (*model.graph.inputs, *model.graph.outputs, *model.graph.initializers.values()):
        if value.type == ir.TensorType(ir.DataType.FLOAT):
            value.type = ir.TensorType(ir.DataType.from_numpy(np.dtype(dtype)))
            if value.const_value is not None:
                value.const_value = ir.tensor(converted(value.const_value.numpy()))
    feeds = {name: converted(array) for name, array in test.feeds.items()}
    return Test(f"{test.name} in {dtype}", ir.to_proto(model), feeds, None)


def variants(tests):
    """Two tests of each op, at old opsets and in other dtypes, where that is valid."""
    single = [t for t in tests if len(t.model.graph.node) == 1 and not t.model.graph.node[0].domain]
    by_op = collections.defaultdict(list)
    for test in single:
        by_op[test.model.graph.node[0].op_type].append(with_constant_options(test))
    for test in (test for group in by_op.values() for test in group[:: max(len(group) - 1, 1)]):
        for old in filter(lambda t: is_valid(t.model), (at_opset(test, n) for n in OLD_OPSETS)):
            yield old
            if any(getattr(array, "dtype", None) == np.float32 for array in old.feeds.values()):
                retyped = (in_dtype(old, dtype) for dtype in OTHER_DTYPES)
                yield from (other for other in retyped if is_valid(other.model))


def judge(test, target, build_error=None):
    """An outcome, and what was seen."""
    try:
        legal = tdp.legalize(test.model, target).model_proto
    except tdp.DtypeError as error:
        return "refused", str(error)
    except Exception as error:
        return "crash", repr(error)
    if is_valid(test.model) and not is_valid(legal):
        return "invalid", ""
    if build_error and (error := build_error(legal)) and not re.search(UNDECIDED, error):
        return "does not build", error[-250:]
    outcome = "only valid"
    for engine in () if test.is_random else test.witnesses:
        try:
            got = engine(legal, test.feeds)
            if not any(agree(got, answer) for answer in (test.answer, *test.witnesses.values())):
                return "wrong", engine.__name__
            outcome = "right"
        except Exception as error:  # Another target may get what this engine lacks.
            if engine is on_onnxruntime and target in ("onnx", CPU):
                return "wrong", repr(error)
    if target == CPU:
        try:
            onnxruntime.InferenceSession(legal.SerializeToString())
        except Exception as error:
            return "wrong", repr(error)
    return outcome, ""


def is_fault(target, outcome):
    return outcome not in OUTCOMES[:3] or (target, outcome) == ("onnx", "refused")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only tests whose name matches it")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--variants", action="store_true", help="at old opsets, in other dtypes")
    parser.add_argument("--build", action="store_true", help="build each graph for tensorrt-rtx")
    options = parser.parse_args()
    quiet()
    tests, builders = [t for t in node_tests() if re.search(options.pattern, t.name)], {}
    if options.variants:
        tests = list(variants(tests))
    if options.build:
        from scripts.tensorrt_builder import build_error

        tests = list(map(with_constant_options, tests))
        builders["tensorrt-rtx"] = functools.partial(build_error, architecture="SM120")
    counts, faults = collections.Counter(), 0
    for test, target in track(list(itertools.product(tests, options.targets)), "Legalizing"):
        outcome, detail = judge(test, target, builders.get(target))
        counts[target, outcome] += 1
        if is_fault(target, outcome):
            faults += 1
            print(f"{test.name}, {target}: {outcome} {detail:.300}", flush=True)
    show(("target", *OUTCOMES), [(t, *(counts[t, o] for o in OUTCOMES)) for t in options.targets])
    print(f"{faults} faults in {counts.total()} runs of {len(tests)} tests")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
