"""This folder is on the path of a vLLM server, whose interpreter has no Ramet."""
