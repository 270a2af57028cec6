"""Which pool serves which work: the pool registry, execution contexts, ops and tensors."""
