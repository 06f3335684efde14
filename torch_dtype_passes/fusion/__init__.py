"""``fuse=True``: runs the fusions of onnxruntime and onnxscript, and keeps the right ones."""
