"""python -m scripts.arm64_table, after `make test-backends`. It needs no ARM machine.

It reads the kernels of onnxruntime's ARM64 wheel, and runs them to find the faulty ones.
"""

import json
import subprocess
from types import SimpleNamespace

from .half_sweep import half_faults
from .onnxruntime_tables import DOMAINS, as_kernel
from .real_backends import ARM64, Arm64, python_on_arm64
from .table_files import write_table

READ_THE_REGISTRY = """import json, onnxruntime
fields = "domain", "op_name", "version_range", "type_constraints"
registry = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
kernels = [{f: getattr(k, f) for f in fields} for k in registry if k.provider.startswith("CPU")]
print(json.dumps([onnxruntime.__version__, kernels]))"""


def main():
    python, environment = python_on_arm64()
    printed = subprocess.check_output([*python, "-c", READ_THE_REGISTRY], env=environment)
    version, registry = json.loads(printed)
    kernels = [as_kernel(SimpleNamespace(**k)) for k in registry if k["domain"] in DOMAINS]
    with Arm64() as process:
        wrong, failing = half_faults(process)
    found = {"wrong_in_half": wrong, "fail_in_half": failing}
    write_table(ARM64, f"onnxruntime {version}", kernels, found)


if __name__ == "__main__":
    main()
