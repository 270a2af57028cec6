"""`cymempool info`: what this installation can do on this machine."""

import argparse

from cymempool._allocators.names import allocator_names, memory_type_of_name
from cymempool._base.constants import HOST
from cymempool._base.errors import NoDeviceError
from cymempool._base.sizes import format_size
from cymempool._cli.terminal import print_table, print_text
from cymempool._driver.device import device_capacity, device_count, device_name
from cymempool._driver.features import build_info, usable_features
from cymempool._driver.loader import driver_version, format_version


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    header = f"CUDA {format_version(build_info.cuda_version)} (location layout: {build_info.location_layout})"
    facts = [
        ("Header", header),
        ("Built with", ", ".join(sorted(build_info.features)) or "no optional feature"),
    ]
    try:
        facts.append(("Driver", f"CUDA {format_version(driver_version())}"))
        facts.append(("Usable", ", ".join(sorted(usable_features())) or "no optional feature"))
    except NoDeviceError as error:
        facts.append(("Driver", f"none: {error}"))
    # Free memory is left out: asking for it would open a context, which takes memory, on every device.
    for device in range(device_count()):
        facts.append((f"Device {device}", f"{device_name(device)}, {format_size(device_capacity(device))}"))
    facts.append(("Host", format_size(device_capacity(HOST))))
    print_table(facts, header=False)
    print_text()
    print_table(
        [("Allocator", "Memory type"), *((name, memory_type_of_name(name)) for name in allocator_names())]
    )
    return 0
