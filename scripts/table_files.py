"""Writes a backend's kernels in the form that `targets/kernel_table.py` reads."""

import json

from torch_dtype_passes.targets.kernel_table import table_path


def merged(kernels):
    """Joins the kernels that differ in the dtypes of one type parameter only."""
    for name in sorted({name for *_, types in kernels for name in types}):
        groups = {}
        for op, first, last, types in kernels:
            others = frozenset((n, frozenset(d)) for n, d in types.items() if n != name)
            key = op, first, last, others, name in types
            groups.setdefault(key, set()).update(types.get(name, ()))
        kernels = [
            (op, first, last, dict(others) | ({name: dtypes} if has_name else {}))
            for (op, first, last, others, has_name), dtypes in groups.items()
        ]
    return kernels


def write_table(name, version, kernels, found=None):
    """Each kernel is an op, its first and last schema version, and each parameter's dtypes."""
    rows = sorted(
        json.dumps([op, first, last, {n: " ".join(sorted(types[n])) for n in sorted(types)}])
        for op, first, last, types in merged(kernels)
    )
    facts = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (found or {}).items())
    head = f'"version": {json.dumps(version)}' + f', "found": {{\n{facts}\n}}' * bool(found)
    text = f'{{{head}, "kernels": [\n' + ",\n".join(rows) + "\n]}\n"
    table_path(name).write_text(text, encoding="utf-8")
