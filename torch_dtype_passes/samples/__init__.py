"""Reading the user's sample inputs, for lowering, `verify` and the command line."""
