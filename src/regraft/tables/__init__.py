"""Table models: their columns, network, training and metrics."""
