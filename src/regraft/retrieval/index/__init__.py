"""A search index on LanceDB: its folder, how it is brought up to date, and how it is searched."""
