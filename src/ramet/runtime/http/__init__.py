"""HTTP with limits: servers, a client, and a relay between them."""
