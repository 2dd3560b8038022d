"""Finding, loading, adapting, quantizing and saving a network."""
