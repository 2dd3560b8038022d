"""What every evaluation gives: metrics that can be resampled, each example's result, and pictures."""
