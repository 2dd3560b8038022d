"""Convolutions and recurrences on a packed row: the layers of hybrids that carry a state in place of a KV cache."""
