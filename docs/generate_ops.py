"""Prints ops.md from the rule table and the registered decompositions."""

import collections

from torch_dtype_passes.decompositions.registry import REAL, decompositions_with
from torch_dtype_passes.rules.lattice import FLOATS, INTEGERS, dtype_name
from torch_dtype_passes.rules.schemas import written_arguments
from torch_dtype_passes.rules.table import EXEMPT, RULES

HEADER = """# Rules and decompositions by op

`make docs` generates this page from the code. In-place and `out=` forms share their op's row. The
columns are the fields of [`Rule`](api.md#rule), with a default left blank. A `*` marks a
decomposition that applies only to some arguments.

| aten op | Operands | Followers | Promotion | Results | Work | Hazard | Decomposed in |
|---|---|---|---|---|---|---|---|"""


def describe(entry):
    dtypes, names = set(entry.dtypes or REAL), []
    for name, group in (("every real dtype", REAL), ("floats", FLOATS), ("integers", INTEGERS)):
        if group <= dtypes:
            dtypes -= group
            names.append(name)
    text = ", ".join(names + sorted(map(dtype_name, dtypes))) + "*" * (entry.when is not None)
    return (
        f"{text} below opset {entry.whole_from}, and some calls from there on"
        if entry.even_then
        else text + f" below opset {entry.whole_from}" * bool(entry.whole_from)
    )


def page():
    decompositions = decompositions_with(opset=18)
    rows = collections.defaultdict(list)
    for op, rule in RULES.items():
        if not written_arguments(op):
            cells = (
                ", ".join(rule.operands),
                ", ".join(rule.followers),
                rule.promotion.replace("default", ""),
                "" if rule.results == ("same",) else ", ".join(rule.results),
                rule.work.replace("arithmetic", ""),
                rule.hazard or "",
                "; ".join(dict.fromkeys(map(describe, decompositions.get(op, ())))),
            )
            _, name, overload = str(op).split(".")
            rows[name, cells].append(overload)
    counts = collections.Counter(name for name, _ in rows)
    lines = [HEADER]
    for (name, cells), overloads in sorted(rows.items()):
        which = f" ({', '.join(sorted(overloads))})" if counts[name] > 1 else ""
        lines.append(f"| `{name}`{which} | {' | '.join(cells)} |")
    lines += ["", "## Pointwise and reduction ops without a rule", ""]
    return "\n".join(lines + [f"- `{op}` {reason}." for op, reason in EXEMPT.items()])


if __name__ == "__main__":
    print(page())
