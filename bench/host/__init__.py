"""What a process can ask of its own host: clocks, cores and the operating system."""
