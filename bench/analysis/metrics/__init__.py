"""From `Events` to numbers."""
