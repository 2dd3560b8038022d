"""The training loop, and the `Task` interface that feeds it."""
