"""`bench.Server`: the serving core, for a user's own program."""
