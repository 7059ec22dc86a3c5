"""Models, workers, environments and arrival schedules."""
