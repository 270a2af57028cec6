"""Which pool serves which work: the pool registry and execution contexts."""
