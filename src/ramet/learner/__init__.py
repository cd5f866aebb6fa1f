"""The learner, which sees only tokens and advantages."""
