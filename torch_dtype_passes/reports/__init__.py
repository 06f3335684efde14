"""What is shown: text, JSON, HTML and progress."""
