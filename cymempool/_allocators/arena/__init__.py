"""The arena: a heap of addresses over pages or slabs, with a lane of freed blocks for each stream."""
