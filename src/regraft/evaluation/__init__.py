"""Metrics that can be bootstrapped, confidence intervals, per-example results and plots."""
