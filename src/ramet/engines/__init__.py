"""Engines, which turn prompt tokens into sampled tokens."""
