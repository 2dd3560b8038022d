"""`task=distill`."""
