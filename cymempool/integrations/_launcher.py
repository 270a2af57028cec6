"""What the launcher of a job of several ranks tells each process."""

import contextlib
import os

# The number of ranks, and this process's own, as torchrun, Open MPI, MPICH and srun give them.
VARIABLES = {
    "WORLD_SIZE": "RANK",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}


def rank_and_count() -> tuple[int, int]:
    """This process's rank and the number of ranks: (0, 1) with no launcher."""
    for count, rank in VARIABLES.items():
        with contextlib.suppress(KeyError, ValueError):
            return int(os.environ.get(rank, 0)), int(os.environ[count])
    return 0, 1
