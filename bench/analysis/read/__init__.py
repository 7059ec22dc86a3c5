"""From a run folder, or from recordings, to `Events` on one clock."""
