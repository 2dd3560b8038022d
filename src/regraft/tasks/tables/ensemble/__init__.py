"""The ensemble: its members, and their blend."""
