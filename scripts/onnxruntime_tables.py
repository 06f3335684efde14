"""python -m scripts.onnxruntime_tables, on a machine with onnxruntime-gpu and CUDA's libraries.

Without those libraries, reading the registry of onnxruntime-gpu ends the process. The CPU build of
onnxruntime writes the CPU provider's table alone.
"""

import onnxruntime

from .table_files import write_table

PROVIDERS = {"CUDAExecutionProvider": "onnxruntime-cuda", "CPUExecutionProvider": "onnxruntime-cpu"}
OPEN_ENDED = 2**31 - 1


def as_kernel(op, versions, types):
    first, last = versions
    tensors = {
        name: {text[7:-1] for text in texts if text.startswith("tensor(")}
        for name, texts in types.items()
    }
    # A kernel without an end does not cover a schema that came after it.
    return op, first, first if last == OPEN_ENDED else last, tensors


def main():
    registry = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    for provider, name in PROVIDERS.items():
        kernels = [
            as_kernel(kernel.op_name, kernel.version_range, kernel.type_constraints)
            for kernel in registry
            if kernel.provider == provider and kernel.domain == ""
        ]
        if kernels:
            write_table(name, f"onnxruntime {onnxruntime.__version__}", kernels)
            print(f"Wrote {len(kernels)} kernels of {provider}.")


if __name__ == "__main__":
    main()
