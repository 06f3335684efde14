"""FX passes. Each decides what to change; `Rewriter` edits a `Draft` of the program."""
