"""Tiny real models, and helpers to run them."""
