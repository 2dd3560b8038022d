"""Finding a checkpoint, and loading its weights and tokenizer."""
