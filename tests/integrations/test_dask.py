"""The Dask plug-in, on worker processes that talk over loopback."""

import importlib.util
from unittest.mock import Mock

import pytest

import cymempool as cm
from tests.simdriver import control
from tests.support.memory import MiB

distributed = pytest.importorskip("distributed")
pytest.importorskip("cuda.core")

from cymempool.integrations import dask as integration  # noqa: E402


def allocate_through_cuda_core(size):
    from cuda.core import Device

    device = Device(0)
    device.set_current()
    distributed.get_worker().kept = device.allocate(size, stream=device.default_stream)


@pytest.mark.gpu
def test_each_worker_gets_a_pool_and_their_statistics_are_gathered(tmp_path):
    if control.active() and importlib.util.find_spec("rmm"):
        pytest.skip("Dask's workers call RMM if it is installed, and it cannot run on the simulated driver")
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        with pytest.raises(ValueError, match="no library is named"):
            integration.install(client, libraries=["pandas"])
        [(first, pools)] = integration.stats(client).items()
        assert pools == {}

        integration.install(client, limit="16MiB", libraries=["cuda.core"])
        client.submit(allocate_through_cuda_core, MiB).result()
        with pytest.raises(Exception, match=r"held by cuda.core 1.0 MiB"):
            client.submit(allocate_through_cuda_core, 16 * MiB).result()
        with pytest.raises(cm.Error, match="already has a pool with other settings"):
            integration.install(client, limit="32MiB", libraries=["cuda.core"])
        cluster.scale(2)
        client.wait_for_workers(2)
        found = integration.stats(client)

    assert found.pop(first)[0].used == MiB
    assert list(found.values()) == [{0: cm.Stats(0, 0, 0, 0, 0, 0, 16 * MiB)}]


def test_a_bad_limit_is_refused_with_no_worker_to_try_it():
    with pytest.raises(ValueError, match="not a size"):
        integration.PoolPlugin(limit="lots")


def test_an_asynchronous_client_is_refused_with_the_way_that_works():
    with pytest.raises(TypeError, match=r"await client\.register_plugin"):
        integration.install(Mock(asynchronous=True))
