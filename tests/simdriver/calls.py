"""The structures and small calls that the conformance tests share."""

import ctypes
import os
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import Structure, byref, c_int, c_size_t, c_ubyte, c_uint64, c_void_p
from pathlib import Path

from tests.simdriver import environment
from tests.support import driver

MIB = 1 << 20
PAGE = 2 * MIB
CHUNK = 32 * MIB
NOWHERE, DEVICE, HOST, HOST_NUMA = range(4)
PINNED, MANAGED = 1, 2
FILE_DESCRIPTOR = 1
NO_ACCESS, READ_WRITE = 0, 3
HOST_FUNCTION = ctypes.CFUNCTYPE(None, c_void_p)
ROOT = Path(__file__).resolve().parents[2]


class Location(Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class Grant(Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class PoolProperties(Structure):
    _fields_ = (
        ("allocation_type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("windows_only", c_void_p),
        ("max_size", c_size_t),
        ("rest", c_ubyte * 56),
    )


class PageProperties(Structure):
    _fields_ = (
        ("allocation_type", c_int),
        ("handle_types", c_int),
        ("location", Location),
        ("windows_only", c_void_p),
        ("compression", c_ubyte),
        ("rdma", c_ubyte),
        ("rest", c_ubyte * 6),
    )


def outcome(name, *arguments):
    """How a call ends, as a word like SUCCESS or NOT_READY."""
    code = driver.status(name, *arguments)
    return driver.error_name(code).removeprefix("CUDA_").removeprefix("ERROR_")


def unused():
    """Somewhere for a call to put a result that nobody wants."""
    return byref(c_uint64())


def pool_properties(where=DEVICE, index=0, allocation_type=PINNED, handle_types=0, max_size=0):
    return byref(PoolProperties(allocation_type, handle_types, Location(where, index), None, max_size))


def page_properties(where=DEVICE, index=0, handle_types=0, rdma=0):
    return byref(PageProperties(PINNED, handle_types, Location(where, index), None, 0, rdma))


def grant(where=DEVICE, index=0, flags=READ_WRITE):
    return byref(Grant(Location(where, index), flags))


def set_pool_attribute(pool, name, value):
    return outcome("cuMemPoolSetAttribute", pool, driver.POOL_ATTRIBUTES[name], byref(c_uint64(value)))


def stream_id(stream):
    result = c_uint64()
    driver.call("cuStreamGetId", stream, byref(result))
    return result.value


def pointer_attribute(ptr, attribute):
    return driver.get("cuPointerGetAttribute", attribute, ptr)


def cpu_can_write(ptr):
    """Asked of the kernel, since trying would crash."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions = line.split()[:2]
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= ptr < end:
            return permissions.startswith("rw")
    return False


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def eventually(condition, seconds=2):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def stays_busy(stream):
    """Whether the stream's work is still not done after ample time to do it."""
    return not eventually(lambda: driver.is_idle(stream), 0.02)


def run(script, *, variables=None, pass_fds=(), **settings):
    """Run a script on this process's driver, or with `settings` on a simulation of its own."""
    preamble = """
        import ctypes, os, resource, sys, threading, time
        from tests.simdriver import control
        from tests.simdriver.calls import *
        from tests.support import driver
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    """
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(preamble) + textwrap.dedent(script)],
        env={**(environment(**settings) if settings else os.environ), **(variables or {})},
        cwd=ROOT,
        pass_fds=pass_fds,
        capture_output=True,
        text=True,
        timeout=60,
    )


def output_of(script, **options):
    """The words that a script prints. It must end well and in silence."""
    result = run(script, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()
