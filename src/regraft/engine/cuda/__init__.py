"""Tuning for CUDA."""
