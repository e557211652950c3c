"""torch's own rendezvous, over a dictionary in place of the coordinator."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.distributed.elastic.rendezvous import RendezvousParameters, api, dynamic_rendezvous

from groupmesh_trainer.distributed.ranks import Ranks
from groupmesh_trainer.elastic import node, rendezvous
from groupmesh_trainer.elastic.standby import Spares
from groupmesh_trainer.elastic.store import CoordinatorStore


@pytest.fixture
def mesh(monkeypatch):
    values, reachable, handlers = {}, threading.RLock(), []

    class Store(CoordinatorStore):
        def __init__(self, *_):
            torch.distributed.Store.__init__(self)

        def peek(self, key):
            with reachable:
                return values.get(key, b"")

        def swap(self, key, expected, value):
            with reachable:
                if expected in (None, self.peek(key)):
                    values[key] = value
                return self.peek(key)

    def handler(least, most):
        """As in a container of its own: each has the same address and process id."""
        generator = dynamic_rendezvous._NodeDescGenerator()
        monkeypatch.setattr(rendezvous._Handler, "_node_desc_generator", generator)
        parameters = RendezvousParameters(
            "groupmesh", "", "launch", least, most, "127.0.0.1", silence=3
        )
        handlers.append(rendezvous.create_handler(Spares(0), parameters))
        return handlers[-1]

    monkeypatch.setattr(rendezvous, "CoordinatorStore", Store)
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    yield SimpleNamespace(handler=handler, reachable=reachable, store=Store)
    for each in handlers:
        each._stop_heartbeats()


def test_nodes_with_one_address_and_process_id_are_told_apart(mesh):
    first, second = mesh.handler(1, 2), mesh.handler(1, 2)
    assert first._this_node != second._this_node
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda handler: handler.next_rendezvous(), (first, second)))
    assert {(result.rank, result.world_size) for result in results} == {(0, 2), (1, 2)}


def test_each_round_has_its_own_port_even_if_the_same_one_is_free(mesh, monkeypatch):
    monkeypatch.setattr(api, "get_free_port", lambda: 40000)
    handler = mesh.handler(1, 1)
    assert len({handler.next_rendezvous().bootstrap_store_info.master_port for _ in range(3)}) == 3


def test_a_newcomer_is_noticed_after_the_coordinator_has_been_away(mesh):
    old, new = mesh.handler(1, 2), mesh.handler(1, 2)
    old.next_rendezvous()
    with mesh.reachable:
        time.sleep(3.5)
    time.sleep(1.1)
    assert not old.num_nodes_waiting()
    new.next_rendezvous()
    deadline = time.monotonic() + 20
    while not old.num_nodes_waiting():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_store_waits_as_long_as_the_process_group(mesh, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Ranks(torch.device("cpu")).join(store := mesh.store(), even_alone=True)
    torch.distributed.destroy_process_group()
    assert store.timeout == timedelta(hours=2)


def test_the_local_address_chooses_the_interface(monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.1", "eth1": "192.0.2.2"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    assert node._interface_variables("192.0.2.2") == {
        "GLOO_SOCKET_IFNAME": "eth1",
        "NCCL_SOCKET_IFNAME": "=eth1",
    }
    assert not node._interface_variables("127.0.0.1")


def test_an_addition_whose_reply_is_lost_counts_once(mesh):
    store, other = mesh.store(), mesh.store()
    swap = store.swap

    def twice(*arguments):
        swap(*arguments)
        store.swap = swap
        assert other.add("count", 10) == 11
        return swap(*arguments)

    store.swap = twice
    assert (store.add("count", 1), other.add("count", 0)) == (1, 11)
