"""The command line's arguments."""

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn

from ..backend_names import DEFAULT_TARGET, RUNNERS, TARGETS
from ..formats.keys import REASONS

_TRUST = (
    "A .pt2 file can run code when it is loaded, like any pickle: use only files that you trust."
)
_HALVES = ["float16", "bfloat16"]
_EXIT_CODES = "Exit codes: 0 fine, 1 a check failed, 2 bad input, 3 a bug in the library."


def error_as_json(message: str) -> str:
    return json.dumps({"ok": False, "error": message})


def build_parser(*, as_json: bool = False) -> argparse.ArgumentParser:
    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            if as_json:
                print(error_as_json(message))
            super().error(message)

    parser = Parser(
        prog="torch-dtype-passes",
        description="Get dtypes right when PyTorch models go to ONNX.",
        epilog=f"{_EXIT_CODES} {_TRUST}",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_TRUST
        )
        sub.add_argument("--json", action="store_true", help="print the report as JSON")
        sub.add_argument("--summary", action="store_true", help="print a short JSON object instead")
        sub.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="import it first, for the classes and ops in a .pt2 file; repeatable",
        )
        sub.add_argument(
            "--html", type=Path, metavar="FILE", help="also write the report as one HTML file"
        )
        sub.add_argument("--debug", action="store_true", help="show tracebacks and torch's logs")
        return sub

    _add_export(command("export", "export a saved program to ONNX"))

    _add_lower(command("lower", "turn an ONNX file into a half one, or repair a half one"))

    legalize = command("legalize", "make an ONNX file from any exporter run on a target")
    legalize.add_argument("onnx", type=Path, help="the .onnx file, which stays as it is")
    _add_output(legalize)

    explain = command("explain", "list every cast, with its reason")
    explain.add_argument("file", type=Path, help="a .pt2 or .onnx file")
    explain.add_argument(
        "--fail-on",
        action="append",
        default=[],
        choices=[*REASONS, "unlabelled"],
        metavar="REASON",
        help="exit with 1 if a cast has this reason: %(choices)s; repeatable",
    )

    verify = command("verify", "run an ONNX file with true half rounding, against a reference")
    verify.add_argument("program", type=Path, help="the reference: a .pt2 or .onnx file")
    verify.add_argument(
        "onnx",
        type=Path,
        nargs="?",
        help="the .onnx file; default: the first, against its float32 form",
    )
    inputs = verify.add_mutually_exclusive_group()
    inputs.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE",
        help="default: the saved example inputs, or random ones",
    )
    _add_axes(inputs)
    inputs.add_argument(
        "--samples", type=Path, nargs="+", metavar="FILE", help="many inputs; the worst is shown"
    )
    verify.add_argument(
        "--tolerance",
        type=float,
        help="relative error; default: a lowered graph's own, or about eager's error",
    )
    _add_metric(verify)
    _add_custom_ops(verify)
    verify.add_argument("--target", choices=TARGETS, help="the backend that must load the graph")
    verify.add_argument("--runner", choices=RUNNERS, help="a real backend that must pass too")
    return parser


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("-o", "--output", type=Path, required=True, metavar="ONNX")
    command.add_argument("--target", choices=TARGETS, help=f"default: {DEFAULT_TARGET}")
    command.add_argument(
        "--allow-narrowing", action="store_true", help="if the target has no exact way to run an op"
    )
    command.add_argument(
        "--external-data",
        action="store_true",
        help="store weights in ONNX.data; automatic above 1.5 GB",
    )


def _add_metric(group: Any) -> None:
    group.add_argument(
        "--metric",
        metavar="NAME",
        help="cosine, psnr, top1, or MODULE:FUNCTION for your function(got, want)",
    )


def _add_custom_ops(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--custom-op",
        action="append",
        default=[],
        metavar="DOMAIN.OP=MODULE:FUNCTION",
        help="computes that op, from arrays by position and attributes by name; repeatable",
    )


def _axis(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"give a name and a size, such as batch=2, not {text!r}")
    return name, int(size)


def _add_axes(group: Any) -> None:
    group.add_argument(
        "--axis",
        type=_axis,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="the size of a dynamic axis in random inputs; repeatable",
    )


def _add_lower(lower: argparse.ArgumentParser) -> None:
    lower.add_argument("onnx", type=Path, help="the .onnx file, which stays as it is")
    _add_output(lower)
    lower.add_argument("--dtype", choices=_HALVES, help="default: the plan's, or float16")
    inputs = lower.add_mutually_exclusive_group()
    inputs.add_argument(
        "--samples",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="real inputs: .npz, .npy, .pt, .safetensors, .json or folders; default: random ones",
    )
    _add_axes(inputs)
    _add_lowering(lower, "--keep-node")
    _add_custom_ops(lower)
    lower.add_argument("--opset", type=int, help="raise it first, for whole norms from 17")
    _add_fuse(lower)


def _add_fuse(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--fuse", action="store_true", default=None, help="write onnxruntime's fused kernels"
    )


def _add_export(export: argparse.ArgumentParser) -> None:
    export.add_argument("program", type=Path, help="a .pt2 file from torch.export.save")
    export.add_argument("--opset", type=int, help="default: the exporter's")
    _add_output(export)
    _add_fuse(export)
    export.add_argument("--output-names", nargs="+", metavar="NAME", help="in the outputs' order")
    export.add_argument(
        "--readable-names",
        action="store_true",
        default=None,
        help="name inputs and outputs by their place in the call and the result",
    )

    opmath = export.add_argument_group("computing half ops in float32")
    opmath.add_argument("--opmath", action="store_true", help="all of them")
    opmath.add_argument(
        "--opmath-op",
        action="append",
        default=[],
        metavar="OP",
        help="such as aten.tanh; repeatable",
    )
    opmath.add_argument(
        "--opmath-module",
        action="append",
        default=[],
        metavar="PATTERN",
        help="such as 'layers.*.norm'; repeatable",
    )
    opmath.add_argument(
        "--no-safety", action="store_true", help="do not widen even where half is wrong"
    )

    lowering = export.add_argument_group("lowering a float32 model, or repairing a half one")
    lowering.add_argument("--lower-precision", choices=_HALVES)
    lowering.add_argument(
        "--samples", type=Path, nargs="+", metavar="FILE", help="default: the saved example inputs"
    )
    _add_lowering(lowering)


def _add_lowering(lowering: Any, *for_nodes: str) -> None:
    lowering.add_argument("--tolerance", type=float, help="relative error; default: 0.01")
    lowering.add_argument(
        "--keep-op", action="append", default=[], metavar="OP", help="keep in float32; repeatable"
    )
    lowering.add_argument(
        "--keep-module",
        *for_nodes,
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep in float32; repeatable",
    )
    lowering.add_argument(
        "--lower-io",
        action="store_true",
        default=None,
        help="make inputs and outputs half too; default: as in the plan",
    )
    lowering.add_argument(
        "--no-lower-io", dest="lower_io", action="store_false", help="whatever the plan says"
    )
    lowering.add_argument(
        "--lower-io-name",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only these, such as 'past_*'; repeatable",
    )
    lowering.add_argument("--runner", choices=RUNNERS, help="meet the tolerance on this backend")
    lowering.add_argument(
        "--rescale", action="store_true", help="scale what outgrows float16 by a power of two"
    )
    lowering.add_argument(
        "--weights-only",
        action="store_true",
        help="store the weights in half, and compute in float32",
    )
    _add_metric(lowering)
    lowering.add_argument("--plan", type=Path, metavar="JSON", help="apply it, with no search")
    lowering.add_argument("--save-plan", type=Path, metavar="JSON", help="write what was decided")
