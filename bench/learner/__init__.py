"""A benchmark's learner: its queue, its steps, and the way of its weights to the model."""
