"""What the local engine and the learner share: a stock `transformers` model that can run on a prefix tree."""
