"""Classifiers of texts, pairs, pictures and sounds."""
