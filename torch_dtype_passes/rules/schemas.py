"""Operator schemas: arguments by name, and the overloads related to an op."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..compat.operators import (
    TO_COPY,
    OpOverload,
    OpOverloadPacket,
    is_dispatched,
    schema,
    takes_dimension_names,
)

aten = torch.ops.aten

CASTS = frozenset(
    {
        TO_COPY,
        aten.to.dtype,
        aten.to.device,
        aten.to.other,
        aten.to.dtype_layout,
        aten.type_as.default,
        torch.ops.prims.convert_element_type.default,
    }
)


def grouped_mm_of_transformers() -> OpOverload | None:
    """Returns transformers' stand-in for `_grouped_mm`.

    It exists only once a mixture of experts is imported.
    """
    packet = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    return None if packet is None else packet.default


def as_aten(op: OpOverload) -> OpOverload:
    """Returns the aten op that another library's op stands in for, or else the op itself."""
    is_a_stand_in = op.namespace != "aten" and op is grouped_mm_of_transformers()
    return aten._grouped_mm.default if is_a_stand_in else op


class Parameter(NamedTuple):
    name: str
    type: str
    default: Any
    keyword_only: bool
    is_out: bool
    is_written: bool


@functools.cache
def parameters(op: OpOverload) -> dict[str, Parameter]:
    return {
        a.name: Parameter(
            a.name,
            str(a.type),
            a.default_value if a.has_default_value() else None,
            a.kwarg_only,
            a.is_out,
            a.alias_info is not None and a.alias_info.is_write,
        )
        for a in schema(op).arguments
    }


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(p.name for p in parameters(op).values() if p.is_written)


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments that a call gives, by name."""
    return {**dict(zip(parameters(op), args, strict=False)), **kwargs}


def with_defaults(op: OpOverload, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments.get(name, p.default) for name, p in parameters(op).items()}


def unbind(op: OpOverload, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Inverts `bind`. Arguments are positional for as long as the schema allows."""
    args, kwargs = [], dict(arguments)
    for name, parameter in parameters(op).items():
        if parameter.keyword_only or name not in kwargs:
            break
        args.append(kwargs.pop(name))
    return tuple(args), kwargs


def call_by_name(op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    args, kwargs = unbind(op, arguments)
    return op(*args, **kwargs)


def overloads(op: OpOverload | OpOverloadPacket) -> Iterator[OpOverload]:
    """Returns the overload itself, or those of a packet that can stand in a graph."""
    if isinstance(op, OpOverload):
        yield op
    else:
        every = (getattr(op, name) for name in op.overloads())
        yield from (
            found for found in every if is_dispatched(found) and not takes_dimension_names(found)
        )


@functools.cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """Returns ``add.Tensor`` for ``add_.Tensor`` or ``add.out``; None if there is no such op."""
    if len(written_arguments(op)) != 1:
        return None
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    if not isinstance(packet, OpOverloadPacket):
        return None
    wanted = [(p.name, p.type) for p in parameters(op).values() if not p.is_out]
    for candidate in overloads(packet):
        signature = [(p.name, p.type) for p in parameters(candidate).values()]
        if signature == wanted and not written_arguments(candidate):
            return candidate
    return None


@functools.cache
def tensor_form(op: OpOverload, names: frozenset[str]) -> OpOverload | None:
    """Finds the overload of ``op`` that takes tensors for the named arguments, if any."""
    own = parameters(op)
    for candidate in (op, *overloads(op.overloadpacket)):
        other = parameters(candidate)
        if list(other) == list(own) and all(
            "Tensor" in p.type if name in names else p.type == own[name].type
            for name, p in other.items()
        ):
            return candidate
    return None
