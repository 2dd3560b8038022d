"""A language model as a reward: what it is asked, and how its grade is read, here or from a server."""
