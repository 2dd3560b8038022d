"""`regraft serve`: a model behind the HTTP protocols that clients already speak."""
