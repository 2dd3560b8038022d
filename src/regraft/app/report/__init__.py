"""A run's folder in, a page out."""
