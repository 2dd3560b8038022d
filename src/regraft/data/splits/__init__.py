"""Train and held-out splits that keep duplicates on one side."""
