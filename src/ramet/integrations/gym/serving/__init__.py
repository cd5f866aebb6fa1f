"""Ramet's environments and judges as NeMo Gym servers, for `ramet serve`."""
