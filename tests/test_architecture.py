import ast
import collections
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import torch_dtype_passes as tdp

PACKAGE = Path(tdp.__file__).parent
TESTS = Path(__file__).parent
SOURCES = sorted(PACKAGE.rglob("*.py"))
# A module may import from its own part and from the layers before it, but from no part beside it.
LAYERS = [
    ["atomic backend_names errors origin"],
    ["formats", "compat"],
    ["rules"],
    ["metrics", "decompositions"],
    ["fx", "onnx"],
    ["targets"],
    ["runtime", "exporter"],
    ["samples", "reports"],
    ["comparison"],
    ["fusion"],
    ["precision", "verification"],
    ["api"],
    ["cli __main__ __init__"],
]
PLACE_OF = {
    name: (level, part)
    for level, parts in enumerate(LAYERS)
    for part in parts
    for name in part.split()
}


def own_imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".")[1:] for alias in node.names)


@pytest.mark.parametrize("folder", sorted({path.relative_to(PACKAGE).parts[0] for path in SOURCES}))
def test_imports_point_down(folder):
    own = PLACE_OF[folder.removesuffix(".py")]
    for path in (path for path in SOURCES if path.relative_to(PACKAGE).parts[0] == folder):
        for imported in own_imports(path):
            other = PLACE_OF[imported[0]]
            assert other == own or other[0] < own[0], (path, imported)
            assert not path.parent.name == imported[1] == "passes" or imported[0] != folder, path


def test_only_the_exporter_joins_the_two_wings():
    for folder in ("targets", "runtime"):
        imports = {i[0] for path in (PACKAGE / folder).rglob("*.py") for i in own_imports(path)}
        assert imports.isdisjoint({"fx", "decompositions"}), folder
    imports = {i[0] for path in (PACKAGE / "onnx").rglob("*.py") for i in own_imports(path)}
    assert "decompositions" not in imports


def test_the_architecture_page_lists_the_layers_in_order():
    page = (Path(__file__).parent.parent / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d+) \| `(\w+)/`", page, re.MULTILINE)
    folders = (path.name for path in PACKAGE.iterdir() if (path / "__init__.py").exists())
    assert {name: int(level) for level, name in rows} == {n: PLACE_OF[n][0] for n in folders}


def test_each_folder_has_its_tests():
    tested = {path.parts[0] for path in (p.relative_to(TESTS) for p in TESTS.rglob("test_*.py"))}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= tested


def test_a_public_name_means_one_thing():
    """A decomposition and a rule's variant are named after their aten op."""
    names = collections.Counter(
        node.name
        for path in SOURCES
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_")
        if "decompositions" not in path.parts[-3:-1] and path.name != "variants.py"
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_hazards_and_the_search_read_only_the_view():
    folder = PACKAGE / "precision"
    files = [f"view/{name}" for name in ("kinds", "ops", "formulas", "groups")]
    files += "cast_costs", "ranges", "scale_regions", "search"
    for path in (*(folder / f"{name}.py" for name in files), *(folder / "hazards").glob("*.py")):
        assert not re.search(r"\bfx\b|\baten\.|onnx_ir", path.read_text("utf-8")), path
        for imported in own_imports(path):
            assert {"fx", "onnx", "graph_view", "sources", "apply"}.isdisjoint(imported), path


def test_private_torch_apis_are_in_one_folder():
    pattern = re.compile(
        r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._schema\b|\bprivate\("
    )
    users = {path.parent.name for path in SOURCES if pattern.search(path.read_text("utf-8"))}
    assert users == {"compat"}


def test_the_onnx_passes_know_no_backend():
    for path in (PACKAGE / "onnx").rglob("*.py"):
        assert not re.search("onnxruntime|tensorrt", path.read_text("utf-8"), re.I), path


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
