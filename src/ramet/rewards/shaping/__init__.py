"""Reward shaping: one pipeline, which the rollout manager applies once to every group."""
