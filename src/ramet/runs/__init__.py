"""What is on disk: the run folder, its checkpoints and its saved rollouts."""
