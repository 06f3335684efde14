"""Working on FX graphs. A pass decides what to change; `Rewriter` edits a `Draft`."""
