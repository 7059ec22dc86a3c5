"""The fork server: it imports torch once, and forks a fresh process for each member of a group."""
