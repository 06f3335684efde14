#!/usr/bin/env bash
# Installs the committed project from a built wheel and from a git URL, each into a clean
# environment outside the checkout, and there exports and verifies a model and runs each guide's
# first command.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
    "${PYTHON:-python3}" -m venv env
    env/bin/pip install --quiet --no-compile "${TORCH:-torch}"
    env/bin/pip install --quiet --no-compile "$@"
    env/bin/python - <<'PYTHON'
import importlib.resources
import torch

assert importlib.resources.files("torch_dtype_passes").joinpath("py.typed").is_file()
model = torch.nn.Linear(4, 4).bfloat16()
torch.export.save(torch.export.export(model, (torch.ones(1, 4).bfloat16(),)), "model.pt2")
PYTHON
    env/bin/torch-dtype-passes export model.pt2 -o model.onnx --target onnxruntime-cpu
    env/bin/torch-dtype-passes legalize model.onnx -o model.trt.onnx --target tensorrt
    env/bin/torch-dtype-passes verify model.pt2 model.onnx --html report.html
    env/bin/python "$repository/tests/guide_files.py" > commands
    while read -r expected command; do
        code=0
        env/bin/torch-dtype-passes $command < /dev/null || code=$?
        [ "$code" = "$expected" ]
    done < commands
    rm -r env model.* report.html
}

"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir wheels "git+file://$repository"
check "$(echo wheels/*.whl)[cpu]"
check "git+file://$repository" onnxruntime
