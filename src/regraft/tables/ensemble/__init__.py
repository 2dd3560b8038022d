"""`quality=best`: members that are cross-validated, and blended by their out-of-fold predictions."""
