"""The debugging options of ``torch.onnx.export``: verbose, report, profile, dump and verify."""

import cProfile
import datetime
import io
import logging
import os
import pstats
import traceback
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from ..compat.onnx_exporter import write_export_report
from ..targets.target import Target
from ..verification.verify import verify
from .example_call import ExampleCall

_logger = logging.getLogger(__name__)


class Diagnostics:
    """Surrounds one export, and writes its report whether or not it succeeds."""

    def __init__(
        self, folder: str | os.PathLike[str], verbose: bool, report: bool, profile: bool
    ) -> None:
        self._folder, self._verbose, self._report = Path(folder), verbose, report
        self._profiler = cProfile.Profile() if profile else None
        self._stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S-%f")
        self._exported: ExportedProgram | None = None
        self._model: Any = None
        self._result = "No errors"

    def __enter__(self) -> "Diagnostics":
        if self._profiler is not None:
            self._profiler.enable()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        profile = self._stop_profiler()
        if self._report:
            result = "".join(traceback.format_exception(error)) if error else self._result
            write_export_report(self._artifact(".md"), self._exported, self._model, result, profile)
        elif profile:
            print(profile)

    def say(self, message: str) -> None:
        if self._verbose:
            print("[torch_dtype_passes]", message)

    def captured(self, exported: ExportedProgram, dump: bool) -> None:
        self._exported = exported
        if dump:
            torch.export.save(exported, self._artifact(".pt2"))
        self.say("Promote, translate, optimize and legalize the graph...")

    def translated(self, program: ONNXProgram) -> None:
        self._model = program.model

    def verify(self, model: Any, program: ONNXProgram, call: ExampleCall, target: Target) -> None:
        try:
            inputs = () if isinstance(model, ExportedProgram) else (call.args, call.kwargs or {})
            verdict = verify(model, program, *inputs, target=target)
            self._result, passed = str(verdict), verdict.ok
        except Exception as error:  # The export itself succeeded, and the caller gets it.
            self._result, passed = f"The graph could not be verified: {error}", False
        self.say(self._result)
        if not passed:
            _logger.warning("%s", self._result)

    def _artifact(self, suffix: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder / f"onnx_export_{self._stamp}{suffix}"

    def _stop_profiler(self) -> str | None:
        if self._profiler is None:
            return None
        self._profiler.disable()
        text = io.StringIO()
        pstats.Stats(self._profiler, stream=text).sort_stats("cumulative").print_stats(40)
        return text.getvalue()
