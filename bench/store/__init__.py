"""Everything on disk: run folders, recordings, and the upgrade of what older releases wrote."""
