"""python -m scripts.onnxruntime_tables, on a machine with onnxruntime-gpu and CUDA's libraries.

Without those libraries, reading the registry of onnxruntime-gpu ends the process. No kernel runs,
so with no GPU, stubs that return success will do for the driver, TensorRT and the device queries.
The CPU build of onnxruntime writes the CPU provider's table alone.
"""

import onnxruntime

from .table_files import write_table

PROVIDERS = {"CUDAExecutionProvider": "onnxruntime-cuda", "CPUExecutionProvider": "onnxruntime-cpu"}
DOMAINS = ("", "com.microsoft", "com.microsoft.nchwc")
OPEN_ENDED = 2**31 - 1


def as_kernel(kernel):
    op, (first, last) = f"{kernel.domain}.{kernel.op_name}".lstrip("."), kernel.version_range
    tensors = {
        name: {text[7:-1] for text in texts if text.startswith("tensor(")}
        for name, texts in kernel.type_constraints.items()
    }
    # A kernel without an end does not cover a schema that came after it.
    return op, first, first if last == OPEN_ENDED else last, tensors


def main():
    registry = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    for provider, name in PROVIDERS.items():
        kernels = [as_kernel(k) for k in registry if k.provider == provider and k.domain in DOMAINS]
        if kernels:
            write_table(name, f"onnxruntime {onnxruntime.__version__}", kernels)
            print(f"Wrote {len(kernels)} kernels of {provider}.")


if __name__ == "__main__":
    main()
