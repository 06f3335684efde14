"""State that a model carries from call to call, and that an ONNX graph cannot."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch.export.graph_signature import OutputKind
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.onnx import ONNXProgram


@contextlib.contextmanager
def noting_assigned_buffers(model: torch.nn.Module, names: list[str]) -> Iterator[None]:
    """A capture records a write to a buffer, but may drop ``self.steps = self.steps + 1``."""
    paths = {id(module): path for path, module in model.named_modules()}

    def note(module: torch.nn.Module, name: str, value: torch.Tensor | None) -> None:
        if id(module) in paths and getattr(module, name, value) is not value:
            names.append(f"{paths[id(module)]}.{name}".lstrip("."))

    with register_module_buffer_registration_hook(note):
        yield


def warn_about_fixed_state(program: ONNXProgram, assigned: Sequence[str]) -> None:
    assert program.exported_program is not None
    specs = program.exported_program.graph_signature.output_specs
    written = (s.target for s in specs if s.target and s.kind != OutputKind.USER_INPUT_MUTATION)
    if names := list(dict.fromkeys([*written, *assigned])):
        warnings.warn(
            f"The model updates {names} in each call, but an ONNX graph holds them fixed, so every "
            "run is like the first call. To carry state, make it an input and an output.",
            stacklevel=3,
        )
