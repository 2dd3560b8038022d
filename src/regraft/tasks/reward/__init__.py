"""`task=reward`."""
