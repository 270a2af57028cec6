"""The environment variables that put a process on the simulated driver."""

import os
import re
from pathlib import Path

MAX_DEVICES = 16
OLDEST_DRIVER = 12000

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{binary}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for binary, base in (("", 1000), ("i", 1024))
}


def environment(
    *, devices: int | None = None, memory: int | str | None = None, driver_version: int | None = None
) -> dict[str, str]:
    """Return this process's environment, changed so that a child runs on the simulated driver.

    A setting that is left out is inherited if this process is on the simulation too. Otherwise there are 2
    devices of 4 GiB. `SIMDRIVER_DEVICES` and `SIMDRIVER_MEMORY` (bytes) are read by `cuInit`. The version is
    a property of the library, since a symbol cannot be hidden from `dlsym` at run time.
    """
    variables = dict(os.environ)
    if devices is not None:
        if not 0 <= devices <= MAX_DEVICES:
            raise ValueError(f"the number of devices must be from 0 to {MAX_DEVICES}, not {devices}")
        variables["SIMDRIVER_DEVICES"] = str(devices)
    if memory is not None:
        variables["SIMDRIVER_MEMORY"] = str(_bytes(memory))
    if driver_version is not None or "SIMDRIVER_FOLDER" not in variables:
        folder = variables["SIMDRIVER_FOLDER"] = str(_build(driver_version))
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, [folder, variables.get("LD_LIBRARY_PATH")]))
    return variables


def _build(driver_version: int | None) -> Path:
    # Imported late: tests that check what cymempool imports must be able to import the controls.
    from tests.simdriver.build import build

    if driver_version is not None and not OLDEST_DRIVER <= driver_version < 100_000:
        raise ValueError(f"the driver version is 12000 or later, 12020 for 12.2; not {driver_version}")
    return build(driver_version)


def _bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([a-z]*)", str(size).strip().lower())
    count = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if not 0 < count <= 1 << 40:
        raise ValueError(f"the memory must be a size like 512MiB or 80GiB, up to 1TiB; not {size!r}")
    return count
