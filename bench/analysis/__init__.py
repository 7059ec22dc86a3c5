"""From a run folder to statistics, findings and verdicts."""
