"""`task=sft`."""
