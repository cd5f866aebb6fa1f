"""One process, the code host, holds all of a run's user code, so that no hang or crash of that code is the run's.

The run's side is `process.py`, `calls.py`, `sessions.py` and `proxies.py`. The host's is `worker.py`, `scoring.py`,
`functions.py` and `classes.py`. The host imports only what its code needs, and never torch.
"""
