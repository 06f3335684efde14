"""Real backends by name, each in a process of its own."""
