"""Corpora, search, ranking metrics and mining."""
