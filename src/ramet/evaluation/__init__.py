"""The settings of `ramet eval`, comparing two evaluations, and rescoring saved rollouts."""
