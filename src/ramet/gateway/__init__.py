"""An OpenAI-style server in front of the policy, which records every call."""
