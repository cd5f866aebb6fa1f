"""The command line, the Python API, and one module for each command."""
