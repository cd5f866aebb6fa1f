"""Rows: reading them, turning them into tasks, and drawing them in a reproducible order."""
