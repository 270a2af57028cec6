OWNERS: tuple[str, ...]
