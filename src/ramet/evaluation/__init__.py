"""Validation and evaluation, comparing two evaluations, and rescoring saved rollouts."""
