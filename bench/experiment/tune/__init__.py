"""`tune`: search for the best setting, and then measure it afresh."""
