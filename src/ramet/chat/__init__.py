"""Conversations in the two OpenAI forms, and reading a model's text into one. Standard library only."""
