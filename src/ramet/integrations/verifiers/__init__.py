"""Environments of the `verifiers` library, each in a worker process that has the library."""
