"""Scored trajectories: tools, environments and rewards."""
