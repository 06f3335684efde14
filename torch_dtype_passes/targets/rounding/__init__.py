"""The parts from which a backend describes a kernel that rounds inside."""
