"""Where a run came from, and what its manifests and trial tables say of it."""
