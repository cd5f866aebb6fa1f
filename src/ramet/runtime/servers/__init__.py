"""Launches servers on loopback, restarts any that dies, and stops them all."""
