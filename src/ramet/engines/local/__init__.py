"""The in-process engine: continuous batching over a stock `transformers` model."""
