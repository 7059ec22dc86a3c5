"""A member: one coordinator, agent or observer process, from its fork to its end."""
