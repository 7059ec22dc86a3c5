"""What answers requests: the serving loop and its batcher."""
