"""Starts the processes of a command: here, under torchrun, or on Ray."""
