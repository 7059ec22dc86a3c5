"""What asks: arrival schedules, thinking, games and workers, and the log of their requests."""
