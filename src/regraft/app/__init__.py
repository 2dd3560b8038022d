"""The command, the Python functions, the server and the report."""
