"""The only wiring: a config goes in, and the parts of a run come out."""
