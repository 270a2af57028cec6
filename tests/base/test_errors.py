import pickle

import pytest

import cymempool as cm

ERRORS = [
    cm.CudaError(2, "CUDA_ERROR_OUT_OF_MEMORY", "cuMemCreate"),
    cm.OutOfMemoryError("no room", 5, cm.Stats(1, 2, 3, 4, 5, 6, None), 7),
    cm.DeviceMismatchError("wrong device", 0, 1),
    cm.NoDeviceError("no driver"),
    cm.UnsupportedError("too old"),
]


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_errors_pass_between_processes_whole(error):
    copy = pickle.loads(pickle.dumps(error))

    assert isinstance(copy, cm.Error)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_errors_are_also_the_builtin_ones_that_users_catch():
    assert issubclass(cm.OutOfMemoryError, MemoryError)
    assert issubclass(cm.DeviceMismatchError, ValueError)
