"""The answers of `forward`, `advise`, `tune` and `compare`."""
