"""A strict simulated CUDA driver, so that the tests need no GPU."""

from tests.simdriver.launch import environment

__all__ = ["environment"]
