"""Gather requests into batches, run them and reply. It knows nothing of the benchmark."""
