"""The run viewer: one page, which asks a local server about run folders or carries the answers with it."""
