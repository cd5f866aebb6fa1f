"""Ramet's environments behind HTTP: as Gym's servers, and in a process of their own for a run."""
