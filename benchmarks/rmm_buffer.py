"""`rmm.DeviceBuffer` on cymempool against RMM's own resources: python benchmarks/rmm_buffer.py"""

import functools
import sys

import rmm
from common import MiB, Report, medians, pairs
from rmm.pylibrmm.stream import DEFAULT_STREAM, Stream

import cymempool as cm
from cymempool.integrations.rmm import _callbacks

COUNT = 20_000


def time_buffer(resource: object, stream: Stream) -> float:
    rmm.mr.set_current_device_resource(resource)
    return pairs(lambda size: rmm.DeviceBuffer(size=size, stream=stream), COUNT)


def main() -> int:
    cm.install(libraries=["rmm"])
    resources = {
        "cymempool": rmm.mr.get_current_device_resource(),
        "its callbacks": rmm.mr.CallbackMemoryResource(*_callbacks(0)),
        "RMM's arena": rmm.mr.ArenaMemoryResource(rmm.mr.CudaMemoryResource(), 256 * MiB),
        "RMM's pool": rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), 256 * MiB),
    }
    report = Report()
    report.line(f"RMM {rmm.__version__}, on {type(resources['cymempool']).__name__}")
    for name, stream in {"default": DEFAULT_STREAM, "created": Stream()}.items():
        times = medians(
            {key: functools.partial(time_buffer, each, stream) for key, each in resources.items()}
        )
        figures = ", ".join(f"{key} {time:.0f} ns" for key, time in times.items())
        report.line(
            f"1 MiB and its free, {name} stream: {figures}",
            "faster than RMM's arena",
            times["cymempool"] < times["RMM's arena"],
        )
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
