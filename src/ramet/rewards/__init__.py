"""From raw rewards to shaped ones, and from those to advantages, as pure functions."""
