"""Translates a Ludwig recipe into ours. Our own keys pass through, so the two may be mixed."""
