"""`task=grpo` and `task=ppo`."""
