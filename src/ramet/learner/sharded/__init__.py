"""The tree learner on several ranks, each a process with a shard of the model."""
