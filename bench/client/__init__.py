"""`infer`, and its connection to a server. Nothing here imports torch."""
