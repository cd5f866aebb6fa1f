"""Environments in slices, each running as one or more instances on this machine or on a Ray cluster."""
