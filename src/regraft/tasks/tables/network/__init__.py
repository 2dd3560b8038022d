"""`quality=fast`: the layers of one network, and its training objective."""
