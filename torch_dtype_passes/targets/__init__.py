"""What each backend runs, gets wrong and rounds. Each has a folder."""
