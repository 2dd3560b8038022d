"""Embedders and rerankers: their data, losses, metrics, search and mining."""
