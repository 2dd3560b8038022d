"""Preference pairs, and the reward models that learn from them."""
