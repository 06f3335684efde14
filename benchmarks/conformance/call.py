"""One call of one op, and the conditions under which it is exported."""

import contextlib
import copy
from dataclasses import dataclass, replace

import torch
from torch.utils import _pytree as pytree

from torch_dtype_passes.exporter.capture.program import capture

from . import cuda_autocast

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]


@dataclass
class Call:
    name: str
    function: object
    args: tuple
    kwargs: dict
    is_composite: bool = False  # More than one step of arithmetic, as a layer or a matmul is.
    is_random: bool = False  # Or uninitialized: only its dtypes and shapes can be compared.
    noise: float = 0.0  # What the roundings of its intermediates can leave where they cancel.
    autocast: tuple | None = None  # The device and the dtype.
    default_dtype: torch.dtype = torch.float32
    resized: tuple = ()  # The same call at other sizes, which the export must also run.
    written: tuple = ()  # The positions of the tensors whose next values are compared too.
    as_module: bool = False  # Captured as `export` captures a module, so a size of 1 stays dynamic.

    @property
    def tensors(self):
        return tuple(v for v in pytree.tree_leaves((self.args, self.kwargs)) if torch.is_tensor(v))

    def copies(self):
        return tuple(tensor.clone() for tensor in self.tensors)

    def __call__(self, *tensors):
        call = self.with_tensors(tensors)
        with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
            return tuple(pytree.tree_leaves(self.function(*call.args, **call.kwargs)))

    def with_tensors(self, tensors):
        remaining = iter(tensors)
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda _: next(remaining), (self.args, self.kwargs)
        )
        return replace(self, args=args, kwargs=kwargs)

    def in_float64(self):
        """The same call with each float tensor and ``dtype=`` argument in float64."""

        def widened(value):
            if torch.is_tensor(value) and value.is_floating_point():
                return value.double()
            return torch.float64 if isinstance(value, torch.dtype) and value in FLOATS else value

        args, kwargs = pytree.tree_map(widened, (self.args, self.kwargs))
        is_layer = isinstance(self.function, torch.nn.Module)
        function = copy.deepcopy(self.function).double() if is_layer else self.function
        return replace(self, function=function, args=args, kwargs=kwargs, autocast=None)

    @property
    def is_on_cuda(self):
        return bool(self.autocast) and self.autocast[0] == "cuda"

    @contextlib.contextmanager
    def conditions(self):
        torch.set_default_dtype(self.default_dtype)
        try:
            with cuda_autocast.available() if self.is_on_cuda else contextlib.nullcontext():
                yield
        finally:
            torch.set_default_dtype(torch.float32)

    def eager(self):
        function = cuda_autocast.traced(self, self.tensors) if self.is_on_cuda else self
        tensors = self.copies()
        return (*function(*tensors), *(tensors[position] for position in self.written))

    def capture(self):
        """The ExportedProgram that every path starts from."""
        shapes = None
        if self.resized:
            dynamic = torch.export.Dim.DYNAMIC
            pairs = zip(self.tensors, self.resized[0].tensors, strict=True)
            axes = [
                {i: dynamic for i, n in enumerate(a.shape) if n != b.shape[i]} for a, b in pairs
            ]
            shapes = (tuple(axes),)
        inputs = cuda_autocast.fakes(self.tensors) if self.is_on_cuda else self.copies()
        if self.as_module:
            return capture(_Module(self).eval(), inputs, {}, shapes)[1]
        return torch.export.export(_Module(self).eval(), inputs, dynamic_shapes=shapes)

    def __str__(self):
        def show(value):
            return f"{str(value.dtype)[6:]}{list(value.shape)}" if torch.is_tensor(value) else value

        args, kwargs = pytree.tree_map(show, (self.args, self.kwargs))
        parts = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
        text = f"{self.name}({', '.join(parts)})"
        if self.autocast:
            text += " under {} autocast to {}".format(*self.autocast)
        if self.default_dtype != torch.float32:
            text += f" with the default dtype {self.default_dtype}"
        return ", then ".join(
            [text, *(str([list(t.shape) for t in c.tensors]) for c in self.resized)]
        )


class _Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.function = call, call.function  # A layer's weights become parameters.

    def forward(self, *tensors):
        return self.call(*tensors)
