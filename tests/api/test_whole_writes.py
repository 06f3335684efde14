"""A model and its data are written together, whatever stops the write."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import normal, on_onnxruntime, parse_graph, shell

import torch_dtype_passes as tdp
from torch_dtype_passes.onnx.files import weights

X = normal(4, 64)
ROWS = "g (float[N,64] x) => (float[N,64] y)"


def layers(seed, last="Identity", factor=1.0):
    text = f"{ROWS} {{ a = MatMul(x, w) b = MatMul(a, v) y = {last}(b) }}"
    return parse_graph(text, w=normal(64, 64, seed=seed), v=normal(64, 64, seed=seed + 1) * factor)


def answer(path):
    return on_onnxruntime(path, x=X)[0].tobytes()


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """Two models whose data files have the same layout."""
    monkeypatch.chdir(tmp_path)
    return tdp.legalize(layers(0)), tdp.legalize(layers(5, "Neg"))


def save_source(model):
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data")
    np.savez("s.npz", x=X)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_at_any_rename_leaves_one_model(programs, monkeypatch, failure, is_after, exists):
    (old, new), replace = programs, Path.replace
    for step in itertools.count():
        if exists:
            old.save("h.onnx", external_data=True)
        steps = itertools.count()

        def failing(source, place, step=step, steps=steps):
            is_it = next(steps) == step
            if is_after or not is_it:
                replace(source, place)
            if is_it:
                raise failure

        with monkeypatch.context() as patch, contextlib.suppress(failure):
            patch.setattr(Path, "replace", failing)
            new.save("h.onnx", external_data=True)
            break
        if files := sorted(os.listdir()):
            assert files == ["h.onnx", "h.onnx.data"]
            assert answer("h.onnx") in [answer(new), *[answer(old)] * exists]
        assert files or not exists
        for file in files:
            os.remove(file)
    assert step == (4 if exists else 2) and answer("h.onnx") == answer(new)


def test_a_killed_process_leaves_no_mixed_pair(programs, monkeypatch, tmp_path_factory):
    """A copy of the folder at each step is what a kill at that step would leave."""
    (old, new), replace, copies = programs, Path.replace, []
    old.save("h.onnx", external_data=True)

    def copying(source, place):
        copies.append(shutil.copytree(".", tmp_path_factory.mktemp("killed") / "folder"))
        replace(source, place)

    monkeypatch.setattr(Path, "replace", copying)
    new.save("h.onnx", external_data=True)
    assert [answer(c / "h.onnx") for c in copies if (c / "h.onnx").exists()] == [answer(old)]
    assert all(len(list(folder.glob("h.onnx*.old"))) >= 1 for folder in copies[1:])


@contextlib.contextmanager
def files_of_at_most(size):
    resource = pytest.importorskip("resource")
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("room", [100, 20_000, 32_700, 32_768 + 500])
@pytest.mark.parametrize("external_data", [True, False])
def test_a_full_disk_leaves_the_old_model(programs, room, external_data):
    """numpy says nothing if only the last bytes of an array do not fit."""
    text = f"{ROWS} {{ a = MatMul(x, w) y = MatMul(a, v) }}"
    old, new = programs[0], tdp.legalize(parse_graph(text, w=normal(64, 66), v=normal(66, 64)))
    old.save("h.onnx", external_data=True)
    with files_of_at_most(room), pytest.raises(OSError):
        new.save("h.onnx", external_data=external_data)
    assert answer("h.onnx") == answer(old) and len(os.listdir()) == 2


@pytest.mark.parametrize("room", [100, 5000, 12_000])
def test_a_full_disk_is_one_line_in_the_shell(programs, room):
    save_source(layers(0))
    with files_of_at_most(room):
        done = shell("lower", "m.onnx", "--samples", "s.npz", "-o", "h.onnx", "--html", "h.html")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert sorted(os.listdir()) == ["m.onnx", "m.onnx.data", "s.npz"]


def test_each_version_behind_a_link_keeps_its_own_weights(programs):
    os.mkdir("store")
    for number, program in enumerate(programs):
        Path("latest.onnx").unlink(missing_ok=True)
        os.symlink(f"store/v{number}.onnx", "latest.onnx")
        program.save("latest.onnx", external_data=True)
    paths = "store/v0.onnx", "store/v1.onnx", "latest.onnx"
    assert list(map(answer, paths)) == list(map(answer, [*programs, programs[1]]))


def test_a_large_result_can_replace_the_source_that_it_still_reads(programs, monkeypatch):
    monkeypatch.setattr(weights, "LARGEST_IN_MEMORY", 0)
    save_source(layers(0))
    lowered = tdp.lower_precision("m.onnx", torch.float16, [{"x": X}])
    want = answer(lowered)
    for path in ("m.onnx", "again.onnx"):
        lowered.save(path, external_data=True)
        assert answer(path) == want


def test_an_external_weight_that_stays_in_float32(programs):
    save_source(layers(0, factor=1e3))
    assert shell("lower", "m.onnx", "--samples", "s.npz", "-o", "h.onnx").returncode == 0
    assert shell("verify", "m.onnx", "h.onnx", "--samples", "s.npz").returncode == 0


@pytest.mark.parametrize("output", ["--html", "--save-plan", "-o"])
@pytest.mark.parametrize("flag", ["--metric=own_code:f", "--import=own_code"])
@pytest.mark.parametrize("victim", ["own_code.py", "own_helper.py"])
def test_no_command_overwrites_the_users_code(programs, monkeypatch, output, flag, victim):
    save_source(layers(0))
    code = {"own_code.py": "from own_helper import f", "own_helper.py": "f = lambda a, b: 0"}
    for name, text in code.items():
        Path(name).write_text(text)
        monkeypatch.setitem(sys.modules, name[:-3], None)
        del sys.modules[name[:-3]]
    done = shell("lower", "m.onnx", "--samples", "s.npz", "-o", "h.onnx", flag, output, victim)
    assert done.returncode == 2 and "would overwrite" in done.stderr
    assert Path(victim).read_text() == code[victim]
