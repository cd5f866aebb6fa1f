"""NeMo Gym's configs, servers and agents as Ramet environments. Gym's forms stop at this package."""
