"""Translates a Ludwig config into a recipe."""
