"""The work of each command, which the Python API also calls."""
