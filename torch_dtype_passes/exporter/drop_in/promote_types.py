"""`promote_types`: a program made ready for plain ``torch.onnx.export``."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.export import ExportedProgram

from ...compat.onnx_exporter import default_opset
from ...compat.operators import INVERSE_REAL_FFT, REAL_FFT, OpOverload
from ...compat.programs import shape_env_of
from ...compat.size_assumptions import Level, noting_size_assumptions
from ...compat.tracing_lock import graph_work
from ...errors import DtypeError, InputError
from ...fx.nodes import require_distinct_inputs, require_program
from ...fx.passes.check_sizes import fail_in_an_op
from ...fx.passes.expand_composites import expand_composites
from ...fx.passes.promote import Policy
from ...fx.pipeline import autocast_again, promote_program, run_passes
from ...fx.program_draft import ProgramDraft
from ...fx.sizes.axes import Axes
from ...fx.sizes.guards import SizeRecord, guards_for
from ...rules.opmath import Opmath
from ...rules.rule import Rule
from ...rules.schemas import aten
from .workarounds import avoid_wrong_translations, guard_against_stock_exporter

# They have rules, but our correction is for the convolution that they are made of.
_HIDING_A_FAULT = {
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
}


def promote_types(
    exported: ExportedProgram,
    opmath: bool | Opmath = False,
    *,
    rules: Mapping[OpOverload, Rule] | None = None,
    decompositions: Mapping[OpOverload, Callable[..., Any]] | None = None,
    opset_version: int | None = None,
) -> ExportedProgram:
    """Returns a new program in which no op promotes implicitly, ready for ``torch.onnx.export``.

    Args:
        exported: What ``torch.export.export`` returns, decomposed or not. It is left untouched, and
            the result shares its weights.
        opmath: Which half ops compute in float32: none, all, or those that an `Opmath` selects.
        rules: A `Rule` for each custom op that promotes.
        decompositions: A function for each custom op that should be replaced by other ops.
        opset_version: The one that ``torch.onnx.export`` will write, by default its own default.
            An op whose dtype that opset lacks is widened.

    Raises:
        DtypeError: If the program cannot be given eager's dtypes, or only `export` gets it right.
    """
    require_program(exported, "promote_types")
    require_distinct_inputs(exported)
    opset = default_opset() if opset_version is None else opset_version
    if type(opset) is not int or opset < 7:
        raise InputError(f"opset_version is a number such as 22, not {opset_version!r}.")
    policy = Policy.of(opmath, rules, decompositions, opset, keeps_whole=True)
    with graph_work():
        with noting_size_assumptions(bool(axes := Axes(exported))) as noted:
            promote_program(draft := ProgramDraft(exported), policy)
            mended = {*policy.decompositions, *([REAL_FFT, INVERSE_REAL_FFT] if axes else [])}
            if expand_composites(draft, policy.rules.keys() - _HIDING_A_FAULT, mended):
                run_passes(draft, policy)
            if avoid_wrong_translations(draft, opset):
                run_passes(draft, policy)
        added = noted.get(shape_env_of(exported), ())
        guards = guards_for(exported, axes, draft, added)
        # Here a guard costs an op on an input, which a mere `Dim(max=)` should not.
        fail_in_an_op(draft, [guard for guard in guards if guard.level is not Level.LIMIT])
        guard_against_stock_exporter(draft, opset)
        promoted = draft.finish()
        if axes:
            SizeRecord(guards).store_in(promoted)
    policy.selection.warn_about_unmatched()
    if problem := autocast_again(promoted.graph_module):
        raise DtypeError(problem)
    return promoted
