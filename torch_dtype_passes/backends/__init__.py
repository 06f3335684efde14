"""What each backend runs and gets wrong, a file for each, and running a graph."""
