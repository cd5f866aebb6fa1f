"""Group judges: from a prompt's rollouts to pairs, from pairs to verdicts, and from verdicts to rewards."""
