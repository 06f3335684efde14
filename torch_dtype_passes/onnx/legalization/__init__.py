"""The `Backend` interface, and the casts and rewrites that make a node run on one."""
