"""Runs in the venv that has `verifiers`, so it imports only what that library depends on, and little of Ramet."""
