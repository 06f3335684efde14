"""`export`, `legalize` and the patch as users call them, with their files and their debugging."""
