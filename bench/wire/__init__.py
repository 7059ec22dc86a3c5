"""How states and replies travel: their layout in bytes, and the transports."""
