"""From one task to one scored group."""
