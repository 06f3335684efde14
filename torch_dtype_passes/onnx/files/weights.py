"""Weights in other files: where they may lie, and when they are read."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx_ir as ir
import torch

from ...errors import InputError
from ..graph.metadata import every_node
from ..graph.nodes import TO_TORCH, every_graph, tensor_view

LARGEST_SMALL_WEIGHT = 1024  # In elements.
LARGEST_IN_MEMORY = 1536 << 20
_NOT_IN_MEMORY = ir.ExternalTensor, ir.LazyTensor
_Change = Callable[[ir.TensorProtocol], ir.TensorProtocol]


def _weights(model: ir.Model) -> list[ir.Value]:
    return [value for graph in every_graph(model) for value in graph.initializers.values()]


def _constants(model: ir.Model) -> list[tuple[ir.Node, ir.Attr]]:
    pairs = ((node, a) for node in every_node(model) for a in node.attributes.values())
    return [(node, a) for node, a in pairs if a.type == ir.AttributeType.TENSOR and not a.is_ref()]


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    """Returns the weights and constants whose data lies in other files."""
    weights = (value.const_value for value in _weights(model))
    constants = (attribute.value for _, attribute in _constants(model))
    return [tensor for tensor in (*weights, *constants) if isinstance(tensor, ir.ExternalTensor)]


def _change_tensors(model: ir.Model, of_weight: _Change, of_constant: _Change) -> None:
    for value in _weights(model):
        if value.const_value is not None:
            value.const_value = of_weight(value.const_value)
    for node, attribute in _constants(model):
        if (tensor := of_constant(attribute.value)) is not attribute.value:
            node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)


def find_data_beside(model: ir.Model, file: Path) -> None:
    """Looks for external data beside the named file, or else beside the one that it links to."""
    folders = file.absolute().parent, file.resolve().parent  # The working directory may change.
    for tensor in external_tensors(model):
        found = (folder for folder in folders if os.path.lexists(folder / tensor.location))
        tensor.base_dir = next(found, folders[0])


def follow_links_into_a_cache(model: ir.Model) -> None:
    """Resolves the links of Hugging Face's cache.

    It keeps each file in ``blobs``, and links to it from ``snapshots``.
    """

    def followed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor) or not _is_inside(tensor, os.path.abspath):
            return tensor
        folder, data = Path(tensor.base_dir).resolve(), Path(os.path.realpath(tensor.path))
        roots = [
            root
            for above in folder.parents
            if above.name == "snapshots"
            for root in above.parents[:2]
        ]
        if not any(data.is_relative_to(root / "blobs") for root in roots):
            return tensor
        place = data.name, tensor.offset, tensor.length, tensor.dtype
        return ir.ExternalTensor(*place, shape=tensor.shape, name=tensor.name, base_dir=data.parent)

    _change_tensors(model, followed, followed)


def _is_inside(tensor: ir.ExternalTensor, spelled_out: Callable[[str], str]) -> bool:
    folder = spelled_out(os.fspath(tensor.base_dir))
    return Path(spelled_out(tensor.path)).is_relative_to(folder)


def _problem_with(tensor: ir.ExternalTensor) -> str | None:
    """Says why external data may not be read.

    A file from a stranger must not make us copy any other file on this machine.
    """
    path = Path(tensor.path)
    if not (_is_inside(tensor, os.path.abspath) and _is_inside(tensor, os.path.realpath)):
        return "lies outside the model's folder, and so is not read. Put a copy of it there"
    if not path.is_file() or path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        return "is missing or truncated. Keep that file beside the model"
    if tensor.base_dir and path.stat().st_nlink > 1:
        return "is a hard link, and so may be any other file. Put a copy in its place"
    return None


def require_weights(model: ir.Model) -> None:
    """Raises if a file of external data is missing, too short, or not the model's to read."""
    for tensor in external_tensors(model):
        if problem := _problem_with(tensor):
            raise InputError(f"The model's weights belong in {tensor.path}, which {problem}.")


def load_small_weights(model: ir.Model) -> None:
    """Reads external data into memory, except for the large weights that can be fed as they lie.

    In a proto that is run from its bytes, a relative path would lead to the working directory.
    """

    def load(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_packed = isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth < 8
        return _loader(math.inf if is_packed else LARGEST_SMALL_WEIGHT)(tensor)

    _change_tensors(model, load, _loader(math.inf))


def load_weights_that_fit(model: ir.Model) -> None:
    """Reads all data into memory if one proto can hold it, and else the small weights."""
    weights = (value.const_value for value in _weights(model))
    fits = sum(tensor.nbytes for tensor in weights if tensor is not None) <= LARGEST_IN_MEMORY
    _change_tensors(model, _loader(math.inf if fits else LARGEST_SMALL_WEIGHT), _loader(math.inf))


def load_constants(model: ir.Model) -> None:
    _change_tensors(model, lambda weight: weight, _loader(math.inf))


def load_all_weights(model: ir.Model) -> None:
    _change_tensors(model, _loader(math.inf), _loader(math.inf))


def load_weights_from(model: ir.Model, files: Iterable[Path]) -> None:
    """Reads into memory what the model would later read from these files, before they change."""
    existing = [file for file in files if file.is_file()]

    def load(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        source = tensor
        while isinstance(source, _Converted):
            source = source.source
        is_affected = isinstance(source, ir.ExternalTensor) and any(
            os.path.exists(source.path) and file.samefile(source.path) for file in existing
        )
        return _loader(math.inf)(tensor) if is_affected else tensor

    _change_tensors(model, load, load)


class _Converted(ir.LazyTensor):
    source: ir.TensorProtocol


def converted(
    tensor: ir.TensorProtocol, dtype: ir.DataType, factor: float = 1
) -> ir.TensorProtocol:
    """Returns a float tensor in another dtype, or scaled.

    A large one is converted each time it is read.
    """

    def convert() -> ir.TensorProtocol:
        raw = tensor.numpy().reshape(-1).view(f"i{tensor.dtype.itemsize:.0f}")
        source = tensor_view(raw).view(TO_TORCH[tensor.dtype])
        result = (source if factor == 1 else source * factor).to(TO_TORCH[dtype])
        array = (
            result.view(torch.uint8).numpy().view(dtype.numpy())
            if raw.size
            else raw.astype(dtype.numpy())
        )
        return ir.Tensor(array.reshape(tensor.shape.numpy()), dtype, name=tensor.name)

    if tensor.size <= LARGEST_SMALL_WEIGHT:
        return convert()
    lazy = _Converted(convert, dtype, ir.Shape(tensor.shape.numpy()), name=tensor.name)
    lazy.source = tensor
    return lazy


def move_external_weights_out_of_bodies(model: ir.Model) -> None:
    """Moves external weights to the main graph, since only those can be fed to a session."""
    for position, body in enumerate(model.graph.subgraphs()):
        for name, value in list(body.initializers.items()):
            if isinstance(value.const_value, _NOT_IN_MEMORY) and not value.is_graph_output():
                del body.initializers[name]
                value.name = f"body_{position}.{name}"
                model.graph.register_initializer(value)


def _loader(most_elements: float) -> _Change:
    def load(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, _NOT_IN_MEMORY) and tensor.size <= most_elements:
            # onnx-ir's own loader closes the mapping, which fails while others still read it.
            array = tensor.numpy()
            owned = array.copy() if isinstance(tensor, ir.ExternalTensor) else array
            return ir.Tensor(owned, tensor.dtype, name=tensor.name)
        return tensor

    return load


@contextlib.contextmanager
def without_large_weights(model: ir.Model) -> Iterator[None]:
    """Inside this block the model makes a small proto, in which ONNX's tools look for no file."""
    originals: dict[ir.TensorProtocol, ir.TensorProtocol] = {}

    def hide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        is_small = tensor.size <= LARGEST_SMALL_WEIGHT
        stand_in: ir.TensorProtocol
        if is_small and not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if is_small and isinstance(tensor, ir.ExternalTensor) and not _problem_with(tensor):
            stand_in = _loader(math.inf)(tensor)  # Shape inference reads shapes, axes and the like.
        else:  # ONNX takes a location that starts with "#" for one in memory.
            shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
            stand_in = ir.ExternalTensor("#", None, None, tensor.dtype, shape=shape, name=name)
        originals[stand_in] = tensor
        return stand_in

    def restore(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return originals.get(tensor, tensor)

    try:
        _change_tensors(model, hide, hide)
        yield
    finally:
        _change_tensors(model, restore, restore)
