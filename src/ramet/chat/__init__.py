"""Conversations in the two OpenAI forms: rendering them with a chat template, and parsing a model's text into one."""
