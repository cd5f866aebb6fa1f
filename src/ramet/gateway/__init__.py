"""The server in front of the policy, which speaks OpenAI's and Anthropic's APIs and records every call."""
