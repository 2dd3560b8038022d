"""The output layer, computed only where it is read."""
