"""RMM itself, on the bridge and on the callbacks.

Its resources need no CUDA runtime, unlike its buffers, so these run on the simulated driver too.
"""

import importlib.util
import textwrap

import pytest

from cymempool.integrations._versions import is_older
from tests.support.processes import run_python, without_bridge

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("rmm"), reason="needs RMM")]
needs_bridge = pytest.mark.skipif(is_older("rmm", "26.06"), reason="needs RMM 26.06")

PRELUDE = """
import warnings, pytest, rmm
from cymempool._allocators.rmm_streams import RmmStreams
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        assert cm.install(libraries=["rmm"], limit="8MiB") == ("rmm",)
said = [str(each.message) for each in caught if each.category is RuntimeWarning]
driver.call("cuCtxSetCurrent", driver.primary_context())
resource, MiB = rmm.mr.get_per_device_resource(0), 1 << 20
"""


@pytest.fixture(params=[pytest.param("CymempoolResource", marks=needs_bridge), "CallbackMemoryResource"])
def run(request, tmp_path):
    """Runs a program after the prelude, which must have installed that kind of resource."""
    is_native = request.param == "CymempoolResource"
    start = PRELUDE if is_native else f"import sys; sys.prefix = {str(tmp_path)!r}{PRELUDE}"
    warns = not is_native and not is_older("rmm", "26.06")
    start += f"assert (type(resource).__name__, len(said)) == ({request.param!r}, {warns:d}), said\n"
    environment = None if is_native else without_bridge(tmp_path)
    return lambda source: run_python(start + textwrap.dedent(source), env=environment)


@needs_bridge
def test_the_one_warning_says_why_there_is_no_bridge(tmp_path):
    source = f"import sys; sys.prefix = {str(tmp_path)!r}{PRELUDE}print(*said, sep='\\n')"

    (warning,) = run_python(source, env=without_bridge(tmp_path)).splitlines()

    assert "CXX names no-such-compiler" in warning


@pytest.mark.skipif(not is_older("rmm", "26.06"), reason="needs an RMM before 26.06")
def test_building_for_an_older_rmm_names_the_release_needed():
    run_python("""
        import pytest, rmm
        from cymempool.integrations._bridge.build import BuildError
        from cymempool.integrations._rmm.build import target_of
        with pytest.raises(BuildError, match="is too old") as caught:
            target_of(rmm)
        assert "RMM 26.06 or later" in caught.value.advice
    """)


@needs_bridge
def test_an_unknown_layout_is_not_written_to():
    source = "from cymempool.integrations._rmm import resource\nresource._FIELD_OFFSET -= 8"

    output = run_python(f"{source}{PRELUDE}print(type(resource).__name__, *said)")

    assert output.startswith("CallbackMemoryResource")
    assert "unknown layout" in output


def test_a_block_is_freed_on_the_stream_that_is_named(run):
    run("""
        streams = [cm.Stream(0), cm.Stream(0)]
        busy, other = map(RmmStreams().to_rmm, streams)
        address = resource.allocate(MiB, other)

        with driver.Gate(streams[0]):
            resource.deallocate(address, MiB, busy)
            assert resource.allocate(MiB, other) != address
            assert resource.allocate(MiB, busy) == address
        assert cm.usage()[0].libraries == {"rmm": 2 * MiB}
    """)


def test_running_short_reaches_our_handler_then_rmms_and_is_rmms_error(run):
    run("""
        held, asked = [], []

        def spill(size):
            asked.append("ours")
            return bool(held) and not resource.deallocate(held.pop(), 6 * MiB)

        cm.set_device_pool(0, cm.Arena(0, limit=8 * MiB, on_out_of_memory=spill))
        held.append(resource.allocate(6 * MiB))
        # This adaptor catches only rmm::out_of_memory.
        stacked = rmm.mr.FailureCallbackResourceAdaptor(resource, lambda size: bool(asked.append("RMM's")))
        assert stacked.allocate(5 * MiB)
        with pytest.raises(MemoryError, match="out_of_memory: .*cannot allocate 4.0 MiB on device 0"):
            stacked.allocate(4 * MiB)
        assert asked == ["ours", "ours", "RMM's"], asked
    """)


@needs_bridge
def test_the_bridge_serves_cpp_while_another_thread_holds_the_gil(tmp_path):
    """The thread is started and joined from one call that keeps the GIL, so a need for it would deadlock."""
    (tmp_path / "bridge.cpp").write_text("""
        #include <rmm/mr/per_device_resource.hpp>
        #include <thread>
        extern "C" __attribute__((visibility("default"))) void *on_a_thread() {
            void *kept = nullptr;
            std::thread([&] {
                auto resource = rmm::mr::get_per_device_resource_ref(rmm::cuda_device_id{0});
                resource.deallocate_sync(resource.allocate_sync(100, 256), 100, 256);
                kept = resource.allocate(cuda::stream_ref{cudaStream_t{nullptr}}, 1000, 1 << 16);
            }).join();
            return kept;
        }
    """)
    source = f"""
        import ctypes, pathlib, subprocess
        from cuda.pathfinder import load_nvidia_dynamic_lib
        from cymempool.integrations._bridge.build import command
        from cymempool.integrations._rmm.build import recipe_for, target_of
        folder = pathlib.Path({str(tmp_path)!r})
        recipe = recipe_for(target_of(rmm))._replace(sources=folder)
        subprocess.run([*command(recipe), "-o", folder / "caller.so"], check=True)
        ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path, ctypes.RTLD_GLOBAL)  # for 26.06's header
        call = ctypes.PyDLL(str(folder / "caller.so")).on_a_thread
        call.restype = ctypes.c_size_t
        resource.allocate(1)  # The first allocation makes the pool, in Python.
        print(call() % (1 << 16), cm.usage()[0].libraries)
    """

    assert run_python(PRELUDE + textwrap.dedent(source)) == "0 {'rmm': 1001}\n"
