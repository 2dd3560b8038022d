"""`task=embed`."""
