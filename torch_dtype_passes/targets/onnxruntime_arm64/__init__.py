"""onnxruntime's CPU provider on Linux ARM64, which has true float16 kernels."""
