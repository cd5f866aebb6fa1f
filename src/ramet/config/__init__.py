"""Loading, merging and checking a run's config. Each component's settings live beside that component."""
