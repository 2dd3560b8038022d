"""`task=tabular`."""
