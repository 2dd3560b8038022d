"""The sets of columns that tasks accept, and how a row becomes an example."""
