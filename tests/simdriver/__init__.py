"""A strict simulated CUDA driver, so that the tests need no GPU.

`python -m tests.simdriver -- COMMAND` runs a command on it, `environment` does the same for a subprocess, and
`control` steers it. src/exports.txt lists its functions. It runs no kernels, and has no graph nodes, timed or
external events, `_ptsz` variants or exported pages. Its tests marked `gpu` state what it models: where one
fails on a real driver, the simulation is wrong.
"""

from tests.simdriver.launch import environment

__all__ = ["environment"]
