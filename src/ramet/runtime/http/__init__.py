"""HTTP with limits: the one server and the one client that all of Ramet uses."""
