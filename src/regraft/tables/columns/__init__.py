"""A table's columns: which type each has, and how its cells become numbers and back."""
