"""OpenEnv environments, by their WebSocket protocol."""
