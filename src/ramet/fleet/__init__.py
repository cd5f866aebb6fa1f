"""Other processes: starting them, giving them ports and venvs, and making sure that they end."""
