"""Carrying out a plan, on a program and on a file. Nothing here decides anything."""
