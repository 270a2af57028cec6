"""Zero-copy round trips with the GPU frameworks. A gate makes the producer slow, on a stream of its own."""

import gc
import os
import weakref

import numpy as np
import pytest

import cymempool as cm
from cymempool import ops
from tests.execution.conftest import forget_defaults  # noqa: F401
from tests.execution.routes import ROUTES
from tests.support import driver

pytestmark = pytest.mark.real
COUNT = 1 << 16
DELAY = 0.2

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def need(name):
    return pytest.importorskip(name, reason=f"{name} is not installed")


def slow_sevens():
    """A tensor of zeros, whose stream is held back before it writes sevens."""
    stream = cm.Stream(0)
    with cm.using_pool(cm.Arena(0)):
        tensor, sevens = ops.zip(ops.zeros(COUNT), ops.full(COUNT, 7)).sync_on(stream)
    driver.Gate(stream).open_after(DELAY)
    return ops.copy_into(tensor, sevens).async_on(stream)


def slowly_write_ones(ptr, handle):
    driver.synchronize(handle)
    driver.Gate(handle).open_after(DELAY)
    driver.fill(ptr, COUNT, 1, handle)


def assert_imports_ones(source, ptr):
    tensor = cm.Tensor.from_dlpack(source, stream=cm.Stream(0))
    assert tensor.buffer.ptr == ptr
    assert tensor.to_host().sum() == COUNT


def test_pytorch():
    torch = need("torch")
    torch.zeros(COUNT, device="cuda").cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = slow_sevens()
        theirs = torch.from_dlpack(tensor)
        assert (theirs.cpu() == 7).all()
        assert theirs.data_ptr() == tensor.buffer.ptr == cm.Tensor.from_dlpack(theirs).buffer.ptr

        source = torch.zeros(COUNT, dtype=torch.uint8, device="cuda")
        slowly_write_ones(source.data_ptr(), torch.cuda.current_stream().cuda_stream)
        assert_imports_ones(source, source.data_ptr())


def test_pytorch_bfloat16_empty_tensors_and_buffers():
    torch = need("torch")
    theirs = torch.from_dlpack(ops.full((2, 3), 1.3, "bfloat16").sync())
    assert torch.equal(theirs.cpu(), torch.full((2, 3), 1.3, dtype=torch.bfloat16))
    assert cm.Tensor.from_dlpack(theirs).dtype == "bfloat16"
    empty = cm.Tensor.from_dlpack(torch.from_dlpack(ops.empty((0, 3)).sync()))
    assert (empty.shape, empty.buffer.ptr, empty.buffer.device) == ((0, 3), 0, 0)
    buffer = ops.ones(8, "uint8").sync().buffer
    assert (
        torch.as_tensor(buffer, device="cuda").data_ptr()
        == torch.from_dlpack(buffer).data_ptr()
        == buffer.ptr
    )


@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_cupy(way):
    cupy = need("cupy")
    cupy.zeros(COUNT).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        tensor = slow_sevens()
        theirs = getattr(cupy, way)(tensor)
        assert (theirs.get() == 7).all()
        assert theirs.data.ptr == tensor.buffer.ptr == cm.Tensor.from_dlpack(theirs).buffer.ptr

        source = cupy.zeros(COUNT, "uint8")
        slowly_write_ones(source.data.ptr, stream.ptr)
        assert_imports_ones(source, source.data.ptr)


def test_cupys_stream_is_kept_for_as_long_as_the_free_needs_it():
    cupy = need("cupy")
    tensor = ops.ones(4).sync()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = cupy.from_dlpack(tensor)
    alive = weakref.ref(stream)
    del stream, theirs
    gc.collect()
    assert alive() is not None
    del tensor
    assert alive() is None


def test_numba():
    cuda = need("numba.cuda")
    cuda.to_device(np.zeros(4)).copy_to_host()
    tensor = slow_sevens()
    theirs = cuda.as_cuda_array(tensor)
    assert (theirs.copy_to_host() == 7).all()
    assert theirs.__cuda_array_interface__["data"][0] == tensor.buffer.ptr
    assert cm.Tensor.from_dlpack(theirs).buffer.ptr == tensor.buffer.ptr

    source = cuda.to_device(np.zeros(COUNT, "uint8"), stream=cuda.stream())
    interface = source.__cuda_array_interface__
    slowly_write_ones(interface["data"][0], interface["stream"])
    assert_imports_ones(source, interface["data"][0])


def test_jax():
    jax = need("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU support")
    total = jax.jit(lambda x: x.sum())
    total(jax.numpy.zeros(COUNT)).block_until_ready()
    tensor = slow_sevens()
    theirs = jax.dlpack.from_dlpack(tensor)
    assert total(theirs) == 7 * COUNT
    assert theirs.unsafe_buffer_pointer() == tensor.buffer.ptr == cm.Tensor.from_dlpack(theirs).buffer.ptr

    # JAX does not show its stream, so its slow producer is a computation that waits for ours.
    increment = jax.jit(lambda x: x + 1)
    increment(theirs).block_until_ready()
    source = increment(jax.dlpack.from_dlpack(slow_sevens()))
    back = cm.Tensor.from_dlpack(source, stream=cm.Stream(0))
    assert set(back.to_host()) == {8}
    assert back.buffer.ptr == source.unsafe_buffer_pointer()


@pytest.mark.parametrize("route", ["await", "graph"])
def test_a_cupy_kernel_inside_with_context(route):
    cupy = need("cupy")
    double = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x", "double_it")
    double(cupy.zeros(COUNT, "float32"), cupy.zeros(COUNT, "float32"))

    def doubled(source):
        def launch(context):
            target = cm.Tensor(source.shape, allocator=context.pool, stream=context.stream)
            with cupy.cuda.ExternalStream(context.stream.handle):
                double(cupy.from_dlpack(source), cupy.from_dlpack(target))
            return target

        return ops.with_context(launch)

    pool = cm.MemPool(0)
    cm.set_device_pool(0, pool)
    result = ROUTES[route](ops.copy(slow_sevens()).then(doubled), 0)
    assert set(result.to_host()) == {14}
    assert driver.owning_pool(result.buffer.ptr) == pool.handle
