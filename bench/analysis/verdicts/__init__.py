"""The answers of `forward`, `advise` and `compare`."""
