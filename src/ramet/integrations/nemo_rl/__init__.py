"""NeMo RL's recipes: what has become of each of their keys, and their conversion to configs."""
