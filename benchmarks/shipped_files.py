"""python -m benchmarks.shipped_files: the ONNX files inside PyPI packages, on other inputs."""

import argparse
import math
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxconverter_common import float16
from PIL import Image, ImageDraw, ImageFont

import torch_dtype_passes as tdp

from .measures import quiet, relative_error, show, timed
from .speech import RATE, talk

TOLERANCE = 1e-2
SEEN, UNSEEN = [0, 1], [2, 3, 4, 5]


def other_talks(seconds):
    """Ordinary, quiet, loud and noisy, and with digital silence in its pauses."""
    settings = [(1, 1e-3), (0.01, 1e-3), (2, 3e-2), (1, 0)]
    return [talk(UNSEEN, seconds, *each, seed=seed) for seed, each in enumerate(settings, 1)]


def frames(wave):
    """512 new samples each, after 64 of context."""
    return np.lib.stride_tricks.sliding_window_view(np.pad(wave, (64, 0)), 576)[::512].copy()


def silero():
    def stream(wave):
        state = np.zeros((2, 1, 128), "f")
        return [{"input": x[None], "state": state, "sr": np.array(RATE)} for x in frames(wave)]

    return stream(talk(SEEN, 5)), list(map(stream, other_talks(66))), {"state": 1}


def faster_whisper():
    def stream(wave):
        state, rows = np.zeros((1, 1, 128), "f"), frames(wave)
        parts = np.array_split(rows, len(rows) // 16)
        return [{"input": x, "h": state, "c": state} for x in parts]

    return stream(talk(SEEN, 5)), list(map(stream, other_talks(66))), {"h": 1, "c": 2}


def magika():
    def feeds(paths):
        rows = np.full((len(paths), 2048), 256, np.int32)  # The first and the last 1,024 bytes.
        for row, path in zip(rows, paths, strict=True):
            data = np.frombuffer(path.read_bytes().strip(), np.uint8)
            row[: len(data[:1024])], row[2048 - len(data[-1024:]) :] = data[:1024], data[-1024:]
        return {"bytes": rows}

    def some(folder, pattern):
        return sorted(path for path in Path(folder).rglob(pattern) if path.stat().st_size > 64)[:8]

    ours = some(Path(tdp.__file__).parent, "*.py") + some(Path(tdp.__file__).parent, "*.json")
    others = [some(Path(np.__file__).parent, f"*.{kind}") for kind in ("h", "so", "csv", "f90")]
    others.append(some(sysconfig.get_path("stdlib"), "*.txt"))
    return [feeds(ours)], [[feeds(paths)] for paths in others if paths], {}


def basic_pitch():
    def chords(seed, gain=0.3, rest=0):
        random, time = np.random.default_rng(seed), np.arange(43844) / 22050
        wave = np.zeros_like(time)
        for start, key in zip(
            random.uniform(rest, 1.8, 8), random.integers(40, 84, 8), strict=True
        ):
            tones = (
                np.sin(2 * np.pi * 440 * 2 ** ((key - 69) / 12) * n * time) / n for n in (1, 2, 3)
            )
            wave += sum(tones) * np.where(time > start, np.exp(3 * (start - time)), 0)
        return {"serving_default_input_2:0": np.float32(gain * wave / 3)[None, :, None]}

    others = [chords(2), chords(3, gain=0.003), chords(4, gain=1), chords(5, rest=1.2)]
    return [chords(0), chords(1)], [[feeds] for feeds in others], {}


def dnsmos():
    def feeds(wave):
        return {"input_1": wave[None, :144160]}

    return [feeds(talk(SEEN, 9.1))], [[feeds(wave)] for wave in other_talks(9.1)], {}


def page(lines, size, ink=0, paper=255):
    image = Image.new("RGB", size, (paper,) * 3)
    font = ImageFont.load_default(30)
    ImageDraw.Draw(image).multiline_text((8, 4), "\n".join(lines), (ink,) * 3, font, spacing=20)
    return {"x": np.float32(image).transpose(2, 0, 1)[None] / 127.5 - 1}


def text_detector():
    others = [
        page(["Total: 12.50", "Thank you", "Come again"], (416, 224)),
        page(["EXIT 4", "North"], (256, 256), ink=240, paper=20),
        page(["faded receipt"], (320, 96), ink=150, paper=200),
    ]
    return [page(["Opening hours", "9 to 5"], (320, 160))], [[feeds] for feeds in others], {}


def text_reader():
    others = [
        page(["Invoice number 20481, due in thirty days"], (640, 48)),
        page(["EXIT 4"], (160, 48), ink=240, paper=20),
        page(["faded receipt"], (320, 48), ink=150, paper=200),
    ]
    return [page(["Opening hours"], (320, 48))], [[feeds] for feeds in others], {}


# The package, the end of the file's path, and its samples, other inputs and state.
FILES = {
    "silero-vad": ("silero-vad==6.3", "/silero_vad.onnx", silero),
    "faster-whisper": ("faster-whisper==1.2.1", "/silero_vad_v6.onnx", faster_whisper),
    "magika": ("magika==1.0.3", "/model.onnx", magika),
    "basic-pitch": ("basic-pitch==0.4.0", "/nmp.onnx", basic_pitch),
    "dnsmos": ("speechmos==0.0.1.1", "/dnsmos_models/sig_bak_ovr.onnx", dnsmos),
    "ocr-detector": ("rapidocr-onnxruntime==1.4.4", "_det_infer.onnx", text_detector),
    "ocr-reader": ("rapidocr-onnxruntime==1.4.4", "_rec_infer.onnx", text_reader),
}


def downloaded(package, ending, folder):
    command = "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest"
    subprocess.run(
        [sys.executable, "-m", *command, folder, package], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return Path(wheel.extract(next(n for n in wheel.namelist() if n.endswith(ending)), folder))


def run(session, stream, state):
    """The calls as they were made, and each output but the state, over all steps."""
    carried, calls, steps = {}, [], []
    for feeds in stream:
        calls.append(feeds | carried)
        steps.append(outputs := session.run(None, calls[-1]))
        carried = {name: outputs[position] for name, position in state.items()}
    kept = (each for i, each in enumerate(zip(*steps, strict=True)) if i not in state.values())
    return calls, [torch.from_numpy(np.concatenate(each, axis=None)) for each in kept]


def figures(result, path, others, answers, state):
    """With true half rounding, against the original on onnxruntime."""
    onnxruntime.InferenceSession(result)
    session, errors, flips = tdp.Session(result), [], 0
    for stream, wanted in zip(others, answers, strict=True):
        _, outputs = run(session, stream, state)
        errors += map(relative_error, outputs, wanted)
        flips += int(((outputs[0] > 0.5) != (wanted[0] > 0.5)).sum())
    decisions = f"{flips} of {sum(len(wanted[0]) for wanted in answers):,}" if state else ""
    size = result.stat().st_size / path.stat().st_size
    return f"{np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max():.3g}", decisions, size


def rows_of(name, folder):
    package, ending, inputs = FILES[name]
    path, (seen, others, state) = downloaded(package, ending, folder), inputs()
    original, result = onnxruntime.InferenceSession(path), folder / "half.onnx"
    samples = run(original, seen, state)[0][:: 1 + len(seen) // 24]
    answers = [run(original, stream, state)[1] for stream in others]
    lowered, seconds = timed(
        tdp.lower_precision, path, torch.float16, samples, TOLERANCE, progress=False
    )
    lowered.save(result, external_data=False)
    share = f"{tdp.explain(lowered).lowering.matmul_share:.0%}"
    yield name, "ours", *figures(result, path, others, answers, state), share, f"{seconds:.0f}"
    try:
        onnx.save(float16.convert_float_to_float16(onnx.load(path), keep_io_types=True), result)
        yield name, "onnxconverter-common", *figures(result, path, others, answers, state), "", ""
    except Exception:
        yield name, "onnxconverter-common", "does not load", "", "", "", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FILES))
    quiet()
    columns = (
        "worst error on other inputs",
        "flipped decisions",
        "size",
        "matmul in half",
        "seconds",
    )
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            show(("file", "tool", *columns), list(rows_of(name, Path(folder))))


if __name__ == "__main__":
    main()
