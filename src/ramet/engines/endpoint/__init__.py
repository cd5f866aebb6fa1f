"""Sampling from any OpenAI-compatible endpoint, for evaluation and for judges."""
