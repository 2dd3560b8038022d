"""`task=classify`."""
