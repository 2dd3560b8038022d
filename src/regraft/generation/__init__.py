"""Sampling from a policy, in this process or on a server."""
