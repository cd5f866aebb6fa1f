"""The protocol that every family of environments implements, and the provider of Python environments."""
