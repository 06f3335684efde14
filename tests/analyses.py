"""The analyses of lowering, with a program as their source and with that program's export."""

import torch

import torch_dtype_passes as tdp
from torch_dtype_passes.precision.analysis import Analysis
from torch_dtype_passes.precision.lower_precision import _open_file, _open_program
from torch_dtype_passes.precision.options import Options
from torch_dtype_passes.reports.progress import Progress
from torch_dtype_passes.rules.opmath import Selection


def analyses_of(program, args, target="onnx"):
    """Both have measured the sample. The export has the fused ops of opset 23."""
    options = Options(
        half=torch.float16,
        tolerance=1e-2,
        metric=None,
        pins=Selection(False),
        lower_io=False,
        target=tdp.Target(target),
        progress=Progress(False),
        runner=None,
        has_random_inputs=False,
    )
    for_export = dict.fromkeys(["opset", "rules", "decompositions", "translations"])
    of_program, _ = _open_program(program, [args], None, for_export, options)
    of_file, _ = _open_file(tdp.export(program, opset_version=23), [args], options)
    analyses = Analysis(of_program, torch.float16), Analysis(of_file, torch.float16)
    for analysis in analyses:
        analysis.measurements.add(list(args), "it")
    return analyses
