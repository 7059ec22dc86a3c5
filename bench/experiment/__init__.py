"""What to measure next. Each command is a short script over a `Session`."""
