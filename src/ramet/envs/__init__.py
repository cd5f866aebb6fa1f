"""Environments, which play and score the rollouts of a prompt."""
