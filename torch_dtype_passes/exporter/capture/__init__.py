"""Capturing a module as an ExportedProgram."""
