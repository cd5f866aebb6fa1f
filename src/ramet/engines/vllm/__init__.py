"""vLLM as the engine, through its HTTP contract alone."""
