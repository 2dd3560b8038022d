"""Tuning for the CPU."""
