"""Forward passes: token ids in, hidden states or log-probabilities out."""
