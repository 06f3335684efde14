import gc
from unittest import mock

import pytest
import torch
from helpers import aten, exported
from torch._subclasses.fake_impls import op_implementations_dict
from torch.export import exported_program as programs

from torch_dtype_passes.compat.composite_kernels import overriding_composites
from torch_dtype_passes.compat.lookup import private
from torch_dtype_passes.compat.onnx_exporter import onnx_decompositions
from torch_dtype_passes.compat.single_calls import tracing_single_calls
from torch_dtype_passes.compat.tracing_lock import graph_work
from torch_dtype_passes.compat.trees import by_path


def test_a_missing_private_api_names_the_versions():
    with pytest.raises(ImportError, match=r"torch\._C\._gone, which torch 2\.\d+.*2\.9 to"):
        private("torch._C", "_gone")


def test_the_cached_decompositions_learn_of_a_new_one():
    with torch.library._scoped_library("compat_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        op = torch.ops.compat_test.twice.default
        assert op not in onnx_decompositions(())
        with mock.patch.dict(torch._decomp.decomposition_table, {op: torch.clone}):
            assert onnx_decompositions(())[op] is torch.clone
            assert op not in onnx_decompositions({op})
        assert op not in onnx_decompositions(())


def test_tracing_single_calls_leaves_torchs_kernels_as_they_were():
    values = [node.meta.get("val") for node in exported(torch.sin, torch.ones(2, 3)).graph.nodes]
    before = dict(aten.flatten.using_ints.py_kernels)
    with tracing_single_calls(onnx_decompositions(()), values) as trace:
        graph = trace(lambda x: aten.flatten(x), values[:1], None)
    (call,) = (node for node in graph.nodes if node.op == "call_function")
    assert call.target is not aten.flatten.using_ints and call.meta["val"].shape == (6,)
    assert aten.flatten.using_ints.py_kernels == before


def test_a_repeated_override_of_composite_ops_is_torchs_own():
    def state():
        return {op: (set(op.py_kernels), op in op_implementations_dict) for op in composite}

    table = onnx_decompositions(())
    composite, _ = programs._split_decomp_table_to_cia_and_python_decomp(dict(table))
    with programs._override_composite_implicit_decomp(composite):
        expected = state()
    before = state()
    for _ in range(2):
        with pytest.raises(KeyError), overriding_composites(table):
            assert state() == expected != before
            raise KeyError
        assert state() == before


def test_graph_work_restores_the_collector_after_an_error():
    with pytest.raises(KeyError), graph_work():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()


def test_leaves_are_named_by_their_paths():
    assert by_path({"cache": [{"key": 1}], "x": 2}) == {"cache.0.key": 1, "x": 2}
