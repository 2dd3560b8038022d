"""`task=rerank`."""
