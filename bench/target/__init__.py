"""Someone else's server as the agent: its protocols, its connections, and a look at it."""
