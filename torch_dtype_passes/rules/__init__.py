"""Which dtype an op computes in. Everything here is pure: no graph is edited."""
