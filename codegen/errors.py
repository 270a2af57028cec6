"""The one error of the generator."""


class HeaderError(Exception):
    """There is no `cuda.h` that the library can be built from; the message says why."""
