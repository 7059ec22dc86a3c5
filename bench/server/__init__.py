"""`bench.Server`: a handle on a running engine, for a user's own program."""
