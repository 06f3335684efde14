"""Files where users keep them, and data that a file has no right to."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from helpers import Function, on_onnxruntime, parse_graph, shell

import torch_dtype_passes as tdp

X, WEIGHT = np.ones((2, 64), "f"), 2 * np.eye(64, dtype="f")


def saved(folder):
    folder.mkdir(parents=True)
    model = parse_graph("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=WEIGHT)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def move_and_link(file, folder, name):
    folder.mkdir(exist_ok=True)
    file.rename(folder / name)
    file.symlink_to(os.path.relpath(folder / name, file.parent))


def assert_is_read(given, tmp_path):
    tdp.legalize(given, "tensorrt").save(tmp_path / "out.onnx")
    np.testing.assert_array_equal(on_onnxruntime(tmp_path / "out.onnx", x=X)[0], 2 * X)
    assert tdp.verify(Function(lambda x: 2 * x), given, torch.randn(2, 64)).ok


@pytest.mark.parametrize("open_it", [str, ir.load])
def test_a_model_hubs_cache(tmp_path, open_it):
    path = saved(tmp_path / "models--a--b/snapshots/main/onnx")
    for file, blob in ((path, "aa"), (path.with_suffix(".data"), "bb")):
        move_and_link(file, tmp_path / "models--a--b/blobs", blob)
    assert_is_read(open_it(path), tmp_path)


def test_a_link_to_the_model_alone(tmp_path):
    (tmp_path / "latest.onnx").symlink_to(saved(tmp_path / "v2"))
    assert_is_read(tmp_path / "latest.onnx", tmp_path)


@pytest.mark.parametrize("how", ["parent", "absolute", "link", "linked blobs", "hard link"])
def test_data_outside_the_folder_is_not_read(tmp_path, how):
    path = saved(tmp_path / "download/snapshots/main")
    data, private = path.with_suffix(".data"), tmp_path / "private"
    move_and_link(data, private, "key")
    proto = onnx.load(path, load_external_data=False)
    locations = {"parent": "../../../private/key", "absolute": str(private / "key")}
    proto.graph.initializer[0].external_data[0].value = locations.get(how, "m.data")
    path.write_bytes(proto.SerializeToString())
    if how == "linked blobs":
        (tmp_path / "download/blobs").symlink_to(private)
        data.unlink(), data.symlink_to("../../blobs/key")
    if how == "hard link":
        data.unlink(), data.hardlink_to(private / "key")
    result = shell("legalize", path, "-o", tmp_path / "out.onnx")
    assert result.returncode == 2 and "Put a copy" in result.stderr
    assert not list(tmp_path.glob("out*"))
    if how in locations:
        with pytest.raises(ValueError, match="outside"):
            tdp.legalize(proto)


def test_large_weights_inside_branches(tmp_path):
    branch = "{0}_branch = {0} () => (float[2,64] {0}_y) {{ {0}_y = MatMul(x, {0}_w) }}"
    branches = ", ".join(map(branch.format, ("then", "else")))
    model = parse_graph(f"g (bool c, float[2,64] x) => (float[2,64] y) {{ y = If<{branches}>(c) }}")
    for attribute in model.graph.node[0].attribute:
        weight = onnx.numpy_helper.from_array(WEIGHT, f"{attribute.g.name}_w")
        attribute.g.initializer.append(weight)
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True)
    assert tdp.verify(
        Function(lambda c, x: 2 * x), path, (torch.tensor(True), torch.randn(2, 64))
    ).ok
    assert shell("legalize", path, "-o", tmp_path / "out.onnx").returncode == 0
    (got,) = on_onnxruntime(tmp_path / "out.onnx", c=np.array(False), x=X)
    np.testing.assert_array_equal(got, 2 * X)


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_runner_gets_a_file_with_data_of_its_own(tmp_path, is_constant):
    model = parse_graph("g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }", w=WEIGHT * 1e5)
    if is_constant:
        constant = onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop())
        model.graph.node.insert(0, constant)
    onnx.save(
        model, path := tmp_path / "m.onnx", save_as_external_data=True, convert_attribute=True
    )

    def runner(path, feeds):
        return on_onnxruntime(path, **feeds)

    with pytest.warns(UserWarning, match="runs nothing"):
        lowered = tdp.lower_precision(path, torch.float16, [{"x": X}], runner=runner)
    record = tdp.explain(lowered).lowering
    assert record.runner_error == 0 and record.seconds_before > 0
    assert tdp.verify(path, ir.load(path), samples=[{"x": X}], runner=runner).ok
    (result,) = tdp.Session(ir.load(path), runner=runner).run(None, {"x": X})
    np.testing.assert_array_equal(result, 2e5 * X)
