"""A default session fuses neighbours, so these run on one."""

import itertools

import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    Function,
    assert_same,
    check_calls,
    check_export,
    normal,
    on_onnxruntime,
    op_types,
    parse_graph,
    randn,
    relative_error,
)

import torch_dtype_passes as tdp
from torch_dtype_passes.runtime import default_session

F32 = torch.float32
TRANSPOSED = {
    "plain": lambda a, v: a.mT @ v,
    "scaled": lambda a, v: (a.mT * 2) @ v,
    "behind a sum": lambda a, v: (a.mT + a.relu().mT) @ v,
}


@pytest.mark.parametrize("form", TRANSPOSED)
@pytest.mark.parametrize("dtype", [torch.float16, F32])
def test_a_transposed_matrix_times_a_vector(form, dtype):
    check_export(TRANSPOSED[form], randn(4, 4, dtype=dtype), randn(4, dtype=dtype))
    check_calls(TRANSPOSED[form], *[(randn(2, n, 3).to(dtype), randn(n).to(dtype)) for n in (3, 5)])


def test_the_default_target_is_guarded_and_tensorrt_is_not():
    model, args = Function(TRANSPOSED["plain"]), (randn(4, 4, dtype=F32), randn(4, dtype=F32))
    program = tdp.export(model, args)
    assert_same(program(*args), model(*args))
    assert op_types(tdp.legalize(program, CPU)) == op_types(program)
    assert op_types(tdp.export(model, args, target="tensorrt")) == ["Transpose", "MatMul"]


@pytest.mark.parametrize("opset", [9, 13])
def test_a_file_with_a_transposed_matrix_times_a_vector(opset):
    text = "g (float[2,2] a, float[2] v) => (float[2] y) { t = Transpose(a) y = MatMul(t, v) }"
    a, v = np.float32([[1, 2], [3, 4]]), np.float32([1, 10])
    (y,) = on_onnxruntime(tdp.legalize(parse_graph(text, opset), CPU), a=a, v=v)
    assert y.tolist() == [31, 42]


def norm(centre=lambda x: x - x.mean(-1, keepdim=True), power=2, keepdim=True):
    weight, bias = randn(4, dtype=F32), randn(4, dtype=F32)

    def function(x):
        x = centre(x)
        return x / (x.pow(power).mean(-1, keepdim) + 0.1).sqrt() * weight + bias

    return function


FALSE_NORMS = {
    "fourth power": ({"power": 4}, (4, 4)),
    "spread without its axis": ({"keepdim": False}, (4, 4)),
    "mean without its axis": ({"centre": lambda x: x - x.mean(-1)}, (4, 4)),
    "mean first": ({"centre": lambda x: x.mean(-1, keepdim=True) - x}, (4, 4)),
    "of a vector": ({}, (4,)),
    "of a vector, not centred": ({"centre": lambda x: x}, (4,)),
    "of a column": ({"centre": lambda x: x}, (4, 1)),
}


@pytest.mark.parametrize("form", FALSE_NORMS)
def test_what_only_looks_like_a_layer_norm(form):
    options, shape = FALSE_NORMS[form]
    check_export(norm(**options), randn(*shape, dtype=F32))


@pytest.mark.parametrize("options", [{}, {"centre": lambda x: x}])
def test_a_true_norm_is_left_to_be_fused(options):
    assert "Reshape" not in op_types(check_export(norm(**options), randn(3, 4, dtype=F32)))


def test_verify_runs_a_real_session_where_a_guard_is_missing():
    model, args = Function(TRANSPOSED["plain"]), (randn(4, 4, dtype=F32), randn(4, dtype=F32))
    stock = torch.onnx.export(model, args, verbose=False)
    verdict = tdp.verify(model, stock, args, target=CPU)
    is_right = torch.allclose(stock(*args)[0], model(*args), atol=1e-5)  # A later release may be.
    assert (verdict.runner, verdict.ok) == (CPU, is_right)
    assert is_right or "legalize" in str(verdict.remedy)

    verdict = tdp.verify(model, tdp.legalize(stock, CPU), args, target=CPU)
    assert (verdict.runner, verdict.ok) == (None, True)


def written_out_norm(opset, dtype, changes):
    """Its dtype changes between float32 and float16 before each op that ``changes`` names."""
    steps = ["u ReduceMean x", "d Sub x u", "p Pow d two", "v ReduceMean p", "e Add v eps"]
    steps += "s Sqrt e", "q Div d s", "z Mul q w", "o Add z b"
    given = {"two": 2, "eps": 1e-3, "w": np.linspace(1, 2, 8), "b": np.linspace(-1, 1, 8)}
    lines, dtypes, weights = [f"n = Neg(r) x = Cast<to={dtype}>(n)"], {"x": dtype}, {}
    for result, op, *operands in map(str.split, steps):
        dtypes[result] = dtype = 11 - dtype if result in changes else dtype
        for index, name in enumerate(operands):
            if name in given:
                weights[name] = np.array(given[name], "f" if dtype == 1 else "e")
            elif dtypes[name] != dtype:
                operands[index] = f"{name}_for_{result}"
                lines.append(f"{operands[index]} = Cast<to={dtype}>({name})")
        lines.append(
            f"{result} = {op}{'<axes=[-1]>' * (op == 'ReduceMean')}({', '.join(operands)})"
        )
    text = f"g (float[2,3,8] r) => (float[2,3,8] y) {{ {' '.join(lines)} y = Cast<to=1>(o) }}"
    return parse_graph(text, opset, **weights)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("dtype", [1, 10])
def test_a_layer_norm_loads_wherever_its_casts_are(opset, dtype):
    r = normal(2, 3, 8)
    (want,) = on_onnxruntime(written_out_norm(opset, 1, ()), r=r)
    for changes in [*"udpvesqzo", *itertools.combinations("updqz", 2)]:
        (got,) = on_onnxruntime(tdp.legalize(written_out_norm(opset, dtype, changes)), r=r)
        assert relative_error(got, want) < 3e-3, changes


@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, F32])
@pytest.mark.parametrize("inside", [torch.float16, torch.bfloat16, F32])
@pytest.mark.parametrize("scaled", [torch.float16, F32])
def test_an_exported_layer_norm_with_casts_loads(given, inside, scaled):
    weight, bias = randn(2, 8, dtype=scaled)

    def function(x):
        x = x.to(given).neg().to(inside)
        x = x - x.mean(-1, keepdim=True)
        x = x / (x.pow(2).mean(-1, keepdim=True) + 0.1).sqrt()
        return (x.to(scaled) * weight + bias).float()

    program = tdp.export(Function(function), (x := randn(3, 8, dtype=F32),), target=CPU)
    assert relative_error(program(x)[0], function(x)) < 2e-2


def test_a_lowered_layer_norm_loads():
    text = """g (float[1,8,64] x) => (float[1,8,64] y) { [first] h = MatMul(x, a)
        u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) p = Pow(d, two) v = ReduceMean<axes=[-1]>(p)
        e = Add(v, eps) s = Sqrt(e) q = Div(d, s) z = Mul(q, w) o = Add(z, b) y = MatMul(o, a) }"""
    weights = {"a": normal(64, 64) / 8, "w": normal(64), "b": normal(64, seed=1)}
    model = parse_graph(text, 17, 8, two=np.float32(2), eps=np.float32(1e-5), **weights)
    x = normal(1, 8, 64)
    half = tdp.lower_precision(model, torch.float16, [{"x": x}], keep_float32=["first"])
    assert relative_error(on_onnxruntime(half, x=x)[0], on_onnxruntime(model, x=x)[0]) < 1e-2


@pytest.mark.parametrize("target", [None, CPU, "onnxruntime-cuda", "tensorrt"])
@pytest.mark.parametrize("embedded", [16, 1 << 20])
def test_verify_opens_a_default_session(target, embedded, monkeypatch):
    monkeypatch.setattr(default_session, "_EMBEDDED_BYTES", embedded)
    model, samples = written_out_norm(17, 1, "z"), [{"r": normal(2, 3, 8)}]
    verdict = tdp.verify(model, model, samples=samples, target=target)
    try:
        on_onnxruntime(model, **samples[0])  # A later release may load it.
    except Exception:
        is_fine = target == "tensorrt"
    else:
        is_fine = True
    assert verdict.ok == is_fine and (is_fine or "legalize" in str(verdict.remedy))
    assert tdp.verify(model, tdp.legalize(model), samples=samples, target=target).ok


def test_lowering_returns_no_graph_that_a_default_session_rejects(monkeypatch):
    def fail(model):
        raise RuntimeError("Type Error in Fused")

    monkeypatch.setattr(default_session, "_open_optimized", fail)
    with pytest.raises(tdp.DtypeError, match=r"would not load.*Type Error in Fused"):
        tdp.lower_precision(torch.nn.Linear(8, 8).eval(), torch.float16, [torch.randn(2, 8)])


@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_quantized_weight_in_a_branch(product, is_inside):
    text = f"""g (float[N,8] x, bool c) => (float[N,8] y) {{ y = If(c) <
        then_branch = a () => (float[N,8] p) {{ d = DequantizeLinear(q, s) p = {product}(x, d) }},
        else_branch = b () => (float[N,8] n) {{ n = Neg(x) }}> }}"""
    codes, feeds = (normal(8, 8) * 40).astype("b"), {"x": normal(4, 8), "c": np.array(True)}
    model = parse_graph(text, 21, q=codes, s=np.float32(0.01))
    if is_inside:
        model.graph.node[0].attribute[0].g.initializer.extend(model.graph.initializer)
        del model.graph.initializer[:]
    (got,) = on_onnxruntime(tdp.lower_precision(model, torch.float16, [feeds]), **feeds)
    assert relative_error(got, feeds["x"] @ codes * 0.01) < 1e-2


def test_a_float64_operand_that_float32_takes_for_neutral():
    def function(x):
        return x * 0 + 1e-60, x * 0 - 1e-60, x * (1 + 1e-10), x / (1 - 1e-10)

    x = torch.randn(4, dtype=torch.float64)
    got = tdp.export(Function(function), (x,))(x)
    torch.testing.assert_close(tuple(got), function(x), rtol=0, atol=0)


def test_a_reciprocal_keeps_the_axes_of_its_ones():
    check_export(lambda x, y: torch.ones(1, 1, 1) / x * y, torch.randn(3), torch.randn(3))
