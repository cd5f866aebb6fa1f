"""Recurrent and convolution layers on a prefix tree."""
