"""From one point's numbers to what limits it, and what to try."""
