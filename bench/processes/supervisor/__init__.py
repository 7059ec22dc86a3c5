"""The supervisor: it starts each group of processes, and reports the one failure that matters."""
