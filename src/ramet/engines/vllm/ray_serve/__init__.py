"""vLLM servers as the replicas of a Ray Serve deployment."""
