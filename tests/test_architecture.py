import ast
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_dtype_passes as tdp
from torch_dtype_passes.compat.lookup import private

PACKAGE = Path(tdp.__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# A module may import from its own layer and from those before it.
LAYERS = [
    "atomic backend_names errors origin precision_plan reasons",
    "compat",
    "rules",
    "decompositions",
    "fx",
    "onnx",
    "backends",
    "reports",
    "exporter",
    "verification",
    "precision",
    "api",
    "cli __main__ __init__",
]
LAYER_OF = {name: level for level, names in enumerate(LAYERS) for name in names.split()}


def own_imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1:] for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        own = path.relative_to(PACKAGE).with_suffix("").parts
        for imported in own_imports(path):
            assert LAYER_OF[imported[0]] <= LAYER_OF[own[0]], (path, imported)
            assert not own[:2] == tuple(imported[:2]) == (own[0], "passes"), (path, imported)


def test_the_architecture_page_lists_the_layers_in_order():
    page = (Path(__file__).parent.parent / "docs/architecture.md").read_text(encoding="utf-8")
    folders = [names.split()[0] for names in reversed(LAYERS[1:])]
    assert re.findall(r"^\| `(\w+)/`", page, re.MULTILINE) == folders


def test_no_two_files_share_a_name():
    names = [path.name for path in SOURCES if path.name != "__init__.py"]
    assert sorted(set(names)) == sorted(names)


def test_private_torch_apis_are_in_one_folder():
    pattern = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._schema\b|\bprivate\("
    )
    users = {path.parent.name for path in SOURCES if pattern.search(path.read_text("utf-8"))}
    assert users == {"compat"}


def test_the_onnx_passes_know_no_backend():
    for path in (PACKAGE / "onnx").rglob("*.py"):
        assert not re.search("onnxruntime|tensorrt", path.read_text("utf-8"), re.I), path


def test_the_analysis_reads_only_the_view():
    folder = PACKAGE / "precision"
    files = [f"view/{name}" for name in ("kinds", "ops", "formulas")]
    files += "cast_costs", "ranges", "scale_regions", "search"
    for path in (*(folder / f"{name}.py" for name in files), *(folder / "hazards").glob("*.py")):
        assert not re.search(r"\bfx\b|\baten\b|onnx_ir", path.read_text("utf-8")), path
        assert not any(i[0] in ("fx", "onnx") or "of_" in i[-2] for i in own_imports(path)), path


def test_a_missing_private_api_names_the_versions():
    with pytest.raises(ImportError, match=r"torch\._C\._gone, which torch 2\.\d+.*2\.9 to"):
        private("torch._C", "_gone")


def test_the_fx_passes_load_no_onnx_package_and_change_nothing_in_torch():
    script = """
import sys, torch, torch._decomp
program = torch.export.export(torch.nn.Softshrink(), (torch.ones(2).half(),))
def state():
    return dict(torch._decomp.decomposition_table), set(torch._C._dispatch_get_all_op_names())
before = state()
import torch_dtype_passes as tdp
tdp.promote_types(program, True), tdp.infer_dtypes(program), tdp.decomposition_table()
assert state() == before
print([name for name in ("onnx", "onnx_ir", "onnxscript", "onnxruntime") if name in sys.modules])
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == "[]"


def test_every_public_name_loads():
    assert [getattr(tdp, name).__name__ for name in tdp.__all__] == tdp.__all__
