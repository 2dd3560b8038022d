"""Rollout servers: how each kind is spoken to, and how it is kept on the policy's weights."""
