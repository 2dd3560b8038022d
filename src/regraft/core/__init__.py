"""Errors, settings, logging, safe writes and users' code."""
