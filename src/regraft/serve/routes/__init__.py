"""The routes of each kind of model."""
