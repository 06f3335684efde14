"""On both bundles of onnxruntime-web, and in Chromium."""

import functools
import http.server
import json
import os
import queue
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from guide_files import GUIDES, commands_of, write_files
from helpers import normal, on_onnxruntime, relative_error, shell
from real_runs import lowered_on

from scripts.half_cases import CASES
from scripts.half_sweep import faults_of
from scripts.real_backends import FOLDER, Web

SLICE = "Gemm GridSample Resize SkipSimplifiedLayerNormalization".split()


@pytest.mark.parametrize("case", [c for c in CASES if c.op in SLICE], ids=lambda case: case.op)
def test_a_slice_of_the_sweep(web, case):
    assert list(faults_of(web, case, 4100, errors := [])) == []
    assert errors


def test_a_long_resize_is_right(web):
    nodes, scales = 'y = Resize<mode="linear">(x, , s)', np.float32([1, 1, 1, 3])
    assert lowered_on(web, nodes, normal(1, 1, 2, 600), 1e-2, s=scales)[1] < 1e-3


def test_a_convolution_that_states_no_kernel_shape_runs(web):
    assert (
        lowered_on(web, "y = Conv(x, w)", normal(1, 4, 5, 5), 1e-2, w=normal(4, 4, 3, 3))[1] < 1e-2
    )


def test_a_four_bit_matmul_meets_its_tolerance(shaders):
    codes = np.random.default_rng(0).integers(0, 256, (64, 128, 16), "u1")
    nodes = "y = com.microsoft.MatMulNBits<K=4096, N=64, bits=4, block_size=32>(x, w, s)"
    scales = abs(normal(64, 128)) / 100 + 0.01
    assert lowered_on(shaders, nodes, normal(1, 64, 4096), 2e-3, w=codes, s=scales)[1] < 2e-3


def test_fused_attention_meets_its_tolerance(web):
    nodes = "q = Mul(x, a) y = com.microsoft.MultiHeadAttention<num_heads=2>(q, x, v)"
    weights = {"a": normal(128) * np.float32(0.3), "v": normal(1, 1024, 128, seed=1) + 2}
    assert lowered_on(web, nodes, normal(1, 1024, 128), 2e-3, **weights)[1] < 2e-3


@pytest.mark.parametrize("bundle", ["default", "native"])
def test_half_weights_run_on_a_device_without_half_shaders(bundle):
    with Web(bundle, has_half=False) as process:
        given = "a = MatMul(x, w) y = Tanh(a)", normal(8, 64), 2e-3
        record, error = lowered_on(process, *given, weights_only=True, w=normal(64, 64) / 10)
    assert error < 2e-3 and record.weight_share == 1


PAGE = """<script type="importmap">
{{"imports": {{"onnxruntime-web/webgpu": "/dist/ort.webgpu.bundle.min.mjs"}}}}</script>
<script type="module">
const report = (body) => fetch("/", {{method: "POST", body: JSON.stringify(body)}});
import("/guide.js").then(({{run}}) => run(new Float32Array({numbers}), {shape})).then(
  async (y) => report({{y: [...y], gpu: Boolean(await navigator.gpu?.requestAdapter())}}),
  (error) => report({{error: String(error)}}));
</script>"""
QUIET = """--headless --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync""".split()


def reported_by_chromium(folder, flags):
    """Opens the folder's page, and returns what that posts."""
    posts = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            posts.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*QUIET, *flags, *["--no-sandbox"] * (os.geteuid() == 0)]
        page = f"http://127.0.0.1:{server.server_port}/"
        browser = subprocess.Popen(["chromium", *flags, f"--user-data-dir={folder}/profile", page])
        try:
            return posts.get(timeout=120)
        finally:
            browser.terminate()
            browser.wait()
            server.shutdown()


@pytest.mark.parametrize("flag", ["--enable-unsafe-webgpu", "--disable-gpu"])
def test_the_guides_page_runs_in_chromium(tmp_path, monkeypatch, flag):
    """Its software GPU lacks ``shader-f16``, so the page takes the second file either way."""
    monkeypatch.chdir(tmp_path)
    write_files()
    guide = next(guide for guide in GUIDES if guide.stem == "browser")
    assert {shell(*words).returncode for words, _ in commands_of(guide)} == {0}
    (script,) = re.findall(r"```js\n(.*?)```", guide.read_text("utf-8"), re.DOTALL)
    x = np.load("other_inputs.npz")["x"]
    Path("guide.js").write_text(script, "utf-8")
    Path("index.html").write_text(PAGE.format(numbers=x.ravel().tolist(), shape=list(x.shape)))
    Path("dist").symlink_to(FOLDER / "web/node_modules/onnxruntime-web/dist")
    report = reported_by_chromium(tmp_path, [flag])
    assert report.get("gpu") == (flag != "--disable-gpu"), report
    (want,) = on_onnxruntime(onnx.load("model.onnx"), x=x)
    assert relative_error(np.float32(report["y"]).reshape(want.shape), want) < 3e-3
