from listings import check_pass, parse

from torch_dtype_passes.onnx.passes.slice_sequences import SliceSequences

SECOND_PART = """
g (int8[N] x, {} sizes) => (int8[M] y) {{
    one = Constant<value = int64 {{1}}>()
    parts = SplitToSequence(x, sizes)
    y = SequenceAt(parts, one)
}}"""


def test_one_size_for_all_parts():
    expected = """
        %0 int64 = Mul(sizes, 1)
        %1 int64 = Mul(sizes, 2)
        %2 int8 = Slice(x, %0, %1, 0)
        return %2"""
    check_pass(SliceSequences(), parse(SECOND_PART.format("int64")), expected)


def test_a_size_for_each_part():
    expected = """
        %0 int64 = Slice(sizes, 0, 1)
        %1 int64 = ReduceSum(%0)
        %2 int64 = Slice(sizes, 0, 2)
        %3 int64 = ReduceSum(%2)
        %4 int8 = Slice(x, %1, %3, 0)
        return %4"""
    check_pass(SliceSequences(), parse(SECOND_PART.format("int64[3]")), expected)


def test_a_sequence_read_at_a_computed_position_stays():
    text = """g (int8[N] x, int64 size, int64 i) => (int8[M] y) {
        parts = SplitToSequence(x, size) y = SequenceAt(parts, i) }"""
    assert not SliceSequences()(parse(text)).modified
