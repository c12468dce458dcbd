"""The etcd3 backend, by itself and under stock torchrun."""

import random
import secrets
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from torch.distributed import DistStoreError, PrefixStore
from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from benchmarks.nodes import TORCHRUN, free_port, rendezvous_store
from elasticboard.etcd import Unreachable
from elasticboard.log import open_log
from tests.cluster.test_etcd_log import add_users, certificates
from tests.waiting import wait_for


@pytest.fixture
def join(shared_etcd):
    """Gives the store of one more agent of one job."""
    run_id, stores = secrets.token_hex(4), []

    def join(**config):
        params = RendezvousParameters("etcd3", shared_etcd.endpoints, run_id, 1, 4, "127.0.0.1", **config)
        stores.append(get_rendezvous_handler(params)._store)
        return stores[-1]

    client = open_log(f"etcd://{shared_etcd.endpoints}").client
    join.keys = lambda part="": client.scan(f"/elasticboard-rendezvous/{run_id}/{part}".encode())[0]
    yield join
    for store in stores:
        store.leave()


def test_the_store_answers_as_torchs_own_does(join):
    own, chance = join(), random.Random(0)
    stores = PrefixStore("p", own), PrefixStore("p", rendezvous_store())
    for _ in range(400):
        key, other = chance.choices(["a", "a/b", "ab", "ü"], k=2)
        value, expected = chance.choice(["1", "2", "30"]), chance.choice(["", "1", "2"])
        method, *args = chance.choice(
            [
                ("set", key, value),
                ("add", key, chance.choice([1, 2, -1])),
                ("compare_set", key, expected, value),
                ("check", [key, other]),
                ("delete_key", key),
                ("multi_get", [key, other]) if stores[1].check([key, other]) else ("check", [key]),
            ]
        )
        ours, theirs = (getattr(store, method)(*args) for store in stores)
        assert ours == theirs, (method, args)
    keys = [f"many/{number}" for number in range(300)]
    own.multi_set(keys, keys)
    assert own.multi_get(keys) == [key.encode() for key in keys]


def test_a_get_waits_for_its_key_and_times_out(join):
    waiter, setter = join(), join()
    threading.Timer(0.2, setter.add, ["late", 7]).start()
    assert waiter.get("late") == b"7"
    with pytest.raises(DistStoreError, match="never"):
        waiter.wait(["late", "never"], timedelta(seconds=0.1))


def test_every_add_counts_once_even_if_it_is_sent_twice(join, monkeypatch):
    stores = [join() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda store: store.add("n", 1), stores * 10)) == list(range(1, 41))
    send = stores[0]._client.txn
    monkeypatch.setattr(stores[0]._client, "txn", lambda *args: send(*args) and send(*args))
    assert stores[0].add("n", 1) == 41


def test_keys_outlast_their_ttl_while_an_agent_lives_and_then_expire(join):
    store, brief = join(ttl=3), secrets.token_hex(4).encode()
    store.set("key", "value")
    client = store._client
    client.txn([client.put(brief, b"", client.grant(5))])
    wait_for(lambda: not client.range(brief).kvs, "a longer lease to expire")
    assert store.get("key") == b"value"
    store.leave()
    wait_for(lambda: not join.keys(), "the keys to expire")
    with pytest.raises(RendezvousConnectionError, match="expired"):
        join(rejoin=True)
    with pytest.raises(Unreachable, match="closed"):
        client.range(brief)


def test_the_same_id_again_is_a_new_job(join):
    first = join()
    first.set("key", "old")
    first.leave()
    wait_for(lambda: not join.keys("agents/"), "the agent to leave")
    assert not join().check(["key"])


def test_stock_torchrun_trains_on_it_with_tls_a_password_and_a_dead_endpoint(site, start_etcd):
    cluster = start_etcd(scheme="https", flags=[*certificates(site.folder), "--bcrypt-cost=4"])
    tls = "ca_cert=ours-ca.pem,ssl_cert=ours.pem,ssl_cert_key=ours.key"
    admin = open_log(f"etcd://{cluster.endpoints}?{tls.replace(',', '&')}")
    add_users(admin.client, agent=[b"/elasticboard-rendezvous/"])
    script = site.script("""
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print("sum", total.item(), [name for name in os.environ if "GRPC_ENABLE" in name])
        dist.destroy_process_group()
    """)
    flags = ["--nnodes=2", "--rdzv-backend=etcd3", "--local-addr=127.0.0.1"]
    flags += [f"--rdzv-endpoint=127.0.0.1:{free_port()},{cluster.endpoints}"]
    for _ in range(2):
        site.start(*flags, f"--rdzv-conf={tls},user=agent,password=agent-secret", script, launcher=TORCHRUN)
    assert site.exit_codes() == [0, 0]
    assert (site.told("sum 2.0 []"), site.told("agent-secret")) == (2, 0)


def test_a_torchrun_that_does_not_use_it_loads_two_empty_modules():
    code = "import sys, torch.distributed.run; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    ours = [
        name
        for name in loaded.stdout.split()
        if name.startswith(("agent_plugin", "elasticb", "grpc", "etcd"))
    ]
    assert (sorted(ours), loaded.stderr) == (["agent_plugin", "agent_plugin.etcd3_rendezvous"], "")


def test_an_etcd_that_is_not_there_gives_one_line(site):
    flags = (
        "--rdzv-backend=etcd3",
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-conf=connect_timeout=1",
    )
    node = site.start(*flags, site.script("pass"))
    assert site.exit_codes() == [1]
    (line,) = node.output.splitlines()
    assert line.endswith("the connection was refused.")


def test_under_stock_torchrun_an_outage_expels_nobody_but_silence_does(start_etcd):
    cluster = start_etcd()
    params = RendezvousParameters(
        "etcd3", cluster.endpoints, "job", 2, 2, "127.0.0.1", keep_alive_interval=1, keep_alive_max_attempt=6
    )
    first, second = handlers = [get_rendezvous_handler(params) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert sorted(
            info.rank for info in pool.map(lambda handler: handler.next_rendezvous(), handlers)
        ) == [0, 1]

    def members():
        first.num_nodes_waiting()
        return len(first._state_holder.state.participants)

    cluster.kill()
    time.sleep(7)
    cluster.start()
    wait_for(
        lambda token=first._state_holder._token: members() and first._state_holder._token > token, "a beat"
    )
    assert members() == 2
    second._stop_heartbeats()
    wait_for(lambda: members() == 1, "the silent one to expire")
    first.shutdown()
    for handler in handlers:
        handler._store.leave()
