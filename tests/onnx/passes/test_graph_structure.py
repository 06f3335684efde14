"""The passes that change no dtype."""

from listings import check_pass, parse

from torch_dtype_passes.onnx.passes.inline_functions import InlineFunctions
from torch_dtype_passes.onnx.passes.make_names_unique import MakeNamesUnique


def test_a_function_is_inlined_for_each_dtype_that_it_is_called_with():
    model = parse("""g (float[2] a, float16[2] b) => (float[2] y, float16[2] z) {
        y = local.twice(a)
        z = local.twice(b) }
        <domain: "local", opset_import: ["": 20]> twice (x) => (y) { y = Add(x, x) }""")
    check_pass(
        InlineFunctions(),
        model,
        """
        %0 float32 = Add(a, a)
        %1 float16 = Add(b, b)
        return %0, %1""",
    )
    assert not model.functions


def test_names_are_unique_across_subgraphs_and_the_interface_keeps_its_own():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        chosen = If(c) <
            then_branch = t () => (float[2] later) { later = Sin(x) },
            else_branch = e () => (float[2] y) { y = Cos(x) }>
        later = Neg(chosen)
        y = Abs(later) }""")
    check_pass(
        MakeNamesUnique(),
        model,
        """
        %0 float32 = If(c)
        %1 float32 = Neg(%0)
        %2 float32 = Abs(%1)
        return %2""",
    )
    names = [node.outputs[0].name for node in model.graph.all_nodes()]
    assert (len(set(names)), names[-1]) == (5, "y")
