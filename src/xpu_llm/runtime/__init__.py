"""Runs plans on caches: the runner, the sampler and the scheduler."""
