"""The environments that `type:` can name. They take NeMo Gym's rows."""
