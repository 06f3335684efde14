"""The FX passes, one in each file. None imports another."""
