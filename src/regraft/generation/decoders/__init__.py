"""The running batch of the sampler in this process, and its caches."""
