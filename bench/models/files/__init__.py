"""`--model FILE`: saved models, each read by its own library."""
