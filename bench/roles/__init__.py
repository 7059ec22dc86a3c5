"""What the coordinator, the agents and the observers do."""
