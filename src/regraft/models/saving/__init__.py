"""Saving and exporting a model."""
