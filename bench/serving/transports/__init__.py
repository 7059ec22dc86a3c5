"""Carry a request's bytes to an agent, and its reply's back."""
