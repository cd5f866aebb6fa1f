"""The training loop, for every bound on staleness."""
