"""From rewards to advantages, as pure functions."""
