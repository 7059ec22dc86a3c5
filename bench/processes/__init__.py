"""Form, watch and end the processes of a run."""
