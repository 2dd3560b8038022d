"""Dense, multi-vector and sparse embedders."""
