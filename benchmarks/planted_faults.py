"""python -m benchmarks.planted_faults: how often `verify` is right, on broken and sound graphs."""

import argparse
import collections
import math
import random
from types import MappingProxyType

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.graph.metadata import onnx_origin
from torch_dtype_passes.onnx.graph.nodes import constant_of, follow_with, new_constant, new_node
from torch_dtype_passes.runtime.strict_runner import StrictRunner

from . import models
from .measures import quiet, relative_error, show

_FAMILIES = "Add Sub Mul Div", "Sigmoid Tanh Softsign Erf Sin Cos Neg", "Sqrt Exp Abs Softplus"
_FAMILIES += "Softmax LogSoftmax", "ReduceMean ReduceSum ReduceMax", "Max Min", "And Or"


def another_op(node, rng):
    family = next((f.split() for f in _FAMILIES if node.op_type in f.split()), None)
    if family:
        node.op_type = rng.choice([op for op in family if op != node.op_type])
    return bool(family)


def constant_off_by_a_tenth(node, rng):
    tensors = {i: constant_of(value) for i, value in enumerate(node.inputs) if value is not None}
    floats = [i for i, t in tensors.items() if t is not None and t.dtype.is_floating_point()]
    if floats:
        array = tensors[index := rng.choice(floats)].numpy()
        off = (array.astype("float32") * rng.choice([0.9, 1.1])).astype(array.dtype)
        node.replace_input_with(index, new_constant(off, node))
    return bool(floats)


def dropped_cast(node, rng):
    if node.op_type == "Cast":
        node.op_type = "Identity"
        node.attributes.clear()
        return True
    return False


def swapped_operands(node, rng):
    if node.op_type in ("Sub", "Div", "Pow", "MatMul", "Concat", "Where") and len(node.inputs) > 1:
        *_, first, second = node.inputs
        node.replace_input_with(len(node.inputs) - 2, second)
        node.replace_input_with(len(node.inputs) - 1, first)
        return True
    return False


def wrong_axis(node, rng):
    rank = len(node.inputs[0].shape or ()) if node.inputs and node.inputs[0] is not None else 0
    if rank < 2:
        return False
    if "axis" in node.attributes:
        axis = (node.attributes.get_int("axis") + rng.randrange(1, rank)) % rank
        node.attributes["axis"] = ir.AttrInt64("axis", axis)
    elif "perm" in node.attributes:
        order, (a, b) = list(node.attributes.get_ints("perm")), rng.sample(range(rank), 2)
        order[a], order[b] = order[b], order[a]
        node.attributes["perm"] = ir.AttrInt64s("perm", order)
    elif node.op_type.startswith("Reduce") and constant_of(node.inputs[-1]) is not None:
        axes = (constant_of(node.inputs[-1]).numpy() + rng.randrange(1, rank)) % rank
        node.replace_input_with(1, new_constant(axes, node))
    else:
        return False
    return True


def integer_off_by_one(node, rng):
    tensors = {i: constant_of(value) for i, value in enumerate(node.inputs) if value is not None}
    whole = [i for i, t in tensors.items() if t is not None and t.dtype.is_integer()]
    if whole and node.op_type in ("Add", "Mul", "Mod", "Greater"):
        node.replace_input_with(whole[0], new_constant(tensors[whole[0]].numpy() + 1, node))
        return True
    return False


def one_element_of_garbage(node, rng):
    """NaN or inf in a float output, or a number far off in an integer one."""
    value = node.outputs[0]
    if not value.is_graph_output() or value.dtype == ir.DataType.BOOL:
        return False
    garbage = np.zeros(value.shape.numpy(), value.dtype.numpy())
    far = 10**6 if value.dtype.is_integer() else rng.choice([math.nan, math.inf])
    garbage.flat[rng.randrange(garbage.size)] = far
    addition = new_node("Add", [value, new_constant(garbage, node)], node, value.dtype)
    follow_with(value, addition, "spoiled").shape = value.shape
    return True


FAULTS = [another_op, constant_off_by_a_tenth, dropped_cast, swapped_operands, wrong_axis]
INTEGER_FAULTS = [integer_off_by_one, one_element_of_garbage, another_op, wrong_axis]
TOLERANCE = 0.05  # For the share of integers that differ, and for the metric.


class WithIntegers(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *args):
        y = self.model(*args)
        rows = y.reshape(-1, y.shape[-1])
        places = torch.arange(rows.numel()).reshape(rows.shape)
        return rows.argmax(-1) * 3 + 1, (rows > 0.1).long() * 2, places % 7 + (places > 5)


def changed_choices(got, want):
    """It overlooks a NaN in place of the largest value, and any small one that is ruined."""
    return (got.argmax(-1) != want.argmax(-1)).float().mean().item()


def planted(graph, fault, rng):
    """A copy of the graph with one such fault, and its module. None if it has no place for one."""
    copy = graph.clone()
    nodes = list(copy.graph)
    node = next((node for node in rng.sample(nodes, len(nodes)) if fault(node, rng)), None)
    for value in (value for node in nodes for value in node.outputs):
        if not value.is_graph_output():
            value.shape = None  # A recorded shape would give a wrong axis away.
    return node and (copy, onnx_origin(node).module)


def outputs_of(graph, args):
    """Without `verify`. None if the graph is invalid."""
    try:
        onnx.checker.check_model(ir.to_proto(graph), full_check=True)
        return StrictRunner(graph)(*args)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, tdp.DtypeError):
        return None


class Subject:
    """A model with a float output, at the default limit."""

    kind, faults, terms = "float", FAULTS, MappingProxyType({})

    def __init__(self, name, mode):
        exact, exact_args, _ = models.build(name, "fp32")
        model, self.args, _ = models.build(name, mode)
        self.eager_error = relative_error(model(*self.args), exact(*exact_args))
        self.name, self.program = f"{name} {mode}", torch.export.export(self.wrap(model), self.args)
        self.graph = tdp.export(self.program).model
        self.outputs = StrictRunner(self.graph)(*self.args)

    def wrap(self, model):
        return model

    def matters(self, outputs):
        return not relative_error(outputs[0], self.outputs[0]) <= 10 * self.eager_error


class UnderAMetric(Subject):
    kind, faults = "metric", (*FAULTS, one_element_of_garbage)
    terms = MappingProxyType({"metric": changed_choices, "tolerance": 0.5})

    def matters(self, outputs):
        return not outputs[0].isfinite().all() or changed_choices(*outputs, *self.outputs) > 0.75


class IntegerSubject(Subject):
    kind, faults, terms = "integer", INTEGER_FAULTS, MappingProxyType({"tolerance": TOLERANCE})

    def wrap(self, model):
        return WithIntegers(model)

    def matters(self, outputs):
        """Many are wrong, one is far off, or one that no float feeds is wrong at all."""
        gaps = [(got - want).abs() for got, want in zip(outputs, self.outputs, strict=True)]
        is_gross = any(gap.max() > 1e5 or gap.bool().float().mean() > 0.5 for gap in gaps)
        return is_gross or gaps[-1].any()


class WithScores(WithIntegers):
    """Each score is near 1e-5, as a detector's are on most inputs."""

    def forward(self, *args):
        y = self.model(*args)
        return (y.flatten()[::7].float() / y.float().std() - 12).sigmoid()


class ScoreSubject(Subject):
    kind, terms = "scores", MappingProxyType({"tolerance": 1e-2})

    def wrap(self, model):
        return WithScores(model)

    def matters(self, outputs):
        """The logits are off by a quarter of their spread."""
        return not (outputs[0].log() - self.outputs[0].log()).square().mean().sqrt() <= 0.25


def plant(subjects, count, rng):
    tallies = collections.defaultdict(collections.Counter)
    pairs = [(subject, fault) for subject in subjects for fault in subject.faults]
    while sum(tally["planted"] for tally in tallies.values()) < count:
        subject, fault = rng.choice(pairs)
        if (found := planted(subject.graph, fault, rng)) is None:
            continue
        graph, module = found
        outputs = outputs_of(graph, subject.args)
        tally = tallies[fault.__name__.replace("_", " "), "valid" if outputs else "invalid"]
        tally["planted"] += 1
        fits = outputs and [o.shape for o in outputs] == [o.shape for o in subject.outputs]
        if not fits or subject.matters(outputs):
            verdict = tdp.verify(subject.program, graph, subject.args, **subject.terms)
            named = verdict.first_divergence and verdict.first_divergence.module
            tally.update(matter=1, failed=int(not verdict.ok), located=int(named == module))
            if named != module:
                print(f"{subject.name}, {fault.__name__} in {module!r}: named {named!r}")
    columns = "planted", "matter", "failed", "located"
    rows = [(*key, *(tally[c] for c in columns)) for key, tally in sorted(tallies.items())]
    rows.append(("all", "", *(sum(tally[c] for tally in tallies.values()) for c in columns)))
    show((f"fault ({subjects[0].kind})", "the graph is", *columns), rows)


def fresh(x):
    if x.is_floating_point():
        return torch.randn_like(x)
    if x.max() > 1:
        return torch.randint_like(x, 3, 128)
    return (torch.arange(x.shape[1]) < torch.randint(1, x.shape[1] + 1, (len(x), 1))).to(x.dtype)


def one_number(dtype):
    """The hardest case for a limit: a single output has a single rounding error."""
    layers = nn.Linear(32, 64), nn.SiLU(), nn.LayerNorm(64), nn.Linear(64, 64), nn.SiLU()
    args = (torch.randn(1, 32).to(dtype),)
    program = torch.export.export(nn.Sequential(*layers, nn.Linear(64, 1)).to(dtype).eval(), args)
    return f"one number, {dtype}", program, tdp.export(program).model, args, {}


def sound(subjects, count):
    cases = [(s.name, s.program, s.graph, s.args, s.terms) for s in subjects]
    if subjects[0].kind == "float":
        cases += [one_number(dtype) for dtype in (torch.float16, torch.bfloat16) for _ in range(4)]
    rows = collections.Counter()
    for name, program, graph, args, terms in cases:
        samples = [tuple(map(fresh, args)) for _ in range(math.ceil(count / len(cases)))]
        verdict = tdp.verify(program, graph, samples=samples, **terms)
        rows.update({(name, "runs"): verdict.samples, (name, "alarms"): verdict.failed_samples})
    names = dict.fromkeys(name for name, *_ in cases)
    show(
        (f"model ({subjects[0].kind})", "sound runs", "false alarms"),
        [(n, rows[n, "runs"], rows[n, "alarms"]) for n in names],
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=400)
    parser.add_argument("--sound", type=int, default=1000, help="how many runs of sound graphs")
    parser.add_argument("--kinds", nargs="+", default=["float", "integer", "metric", "scores"])
    options = parser.parse_args()
    quiet()
    for kind, share in ((Subject, 1), (IntegerSubject, 4), (UnderAMetric, 4), (ScoreSubject, 4)):
        if kind.kind in options.kinds:
            subjects = [kind(name, mode) for name in models.TINY for mode in models.HALF_MODES]
            torch.manual_seed(options.seed)
            plant(subjects, options.faults // share, random.Random(options.seed))
            if options.sound:
                sound(subjects, options.sound // share)


if __name__ == "__main__":
    main()
