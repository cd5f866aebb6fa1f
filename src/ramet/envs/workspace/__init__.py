"""A sandboxed folder for each episode, with tools that run code in it."""
