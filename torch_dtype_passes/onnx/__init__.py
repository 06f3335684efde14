"""After lowering: cast labels, the optimizer, targets, legalization and the strict runner."""
