"""The array library: one file for each family of ops, each op beside its derivatives."""
