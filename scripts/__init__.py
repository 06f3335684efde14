"""What generates the tables that ship with the package."""
