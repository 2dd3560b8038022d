"""`task=tag`."""
