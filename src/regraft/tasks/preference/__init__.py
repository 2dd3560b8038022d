"""`task=dpo` and `task=kto`."""
