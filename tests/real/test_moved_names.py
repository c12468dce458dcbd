"""On a torch that has moved a private name, one feature is off, or one line points to `watch`."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.distributed.elastic.rendezvous import dynamic_rendezvous

from agent_plugin.compat import torch_compat
from agent_plugin.compat.required_names import Unsupported
from agent_plugin.probe import snapshot
from agent_plugin.probe import torch_compat as probe_compat
from agent_plugin.probe.channel import Channel
from agent_plugin.probe.frames import Ownership
from agent_plugin.probe.progress import Progress
from benchmarks.nodes import free_port
from elasticboard import events as ev

OPTIONAL = {
    "_popen": "--warm-spares is off",
    "_terminate_process_handler": "--drain-on-sigterm is off",
    "subprocess_handlers": "the exits of workers that the agent stops are not logged",
    "_sanitize": "only heartbeats find a dead node",
    "_matches_machine_hostname": "the rendezvous's host is the node that can bind its address",
}


def moved(*names):
    return {"PYTHONPATH": str(Path(__file__).with_name("scripts") / "moving"), "MOVED": ",".join(names)}


def test_the_agent_restarts_a_job_without_any_of_its_optional_names(site):
    script = site.script("import os\n\nassert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n")
    rendezvous = ("--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}")
    site.start(
        *rendezvous, "--max-restarts=1", "--warm-spares", "--drain-on-sigterm", script, env=moved(*OPTIONAL)
    )
    assert site.exit_codes() == [0]
    assert [site.told(f"has no {name}, so {effect}") for name, effect in OPTIONAL.items()] == [1] * 5
    assert [exited.code for exited in site.moment.job.all(ev.WorkerExited)] == [1, 0]
    assert site.told("Restarting the workers (restart 1 of 1)") == 1


@pytest.mark.parametrize("name", ["_setup_local_watchdog", "check_env", "_op_executor"])
def test_without_an_essential_name_one_line_points_to_watch(site, name):
    node = site.start("--standalone", site.script("open('ran', 'w')"), env=moved(name))
    assert site.exit_codes() == [1]
    [line] = node.output.splitlines()
    assert name in line and "`elasticboard watch -- torchrun" in line
    assert not (site.folder / "ran").exists()


def test_a_round_is_never_left_to_expire_by_date(capsys):
    handler = SimpleNamespace(_state_holder=SimpleNamespace())
    torch_compat.expire_by_own_clock(handler, members_send=True)
    assert "keep-alives expire by date" in capsys.readouterr().err
    with pytest.raises(Unsupported, match="has no _settings"):
        torch_compat.expire_by_own_clock(handler, members_send=False)


def test_a_rendezvous_action_that_has_moved_is_found_before_it_is_needed(monkeypatch):
    monkeypatch.setattr(dynamic_rendezvous, "_Action", SimpleNamespace(FINISH=0))
    with pytest.raises(Unsupported, match="REMOVE_FROM_WAIT_LIST"):
        torch_compat.DynamicSteps(None)


@pytest.fixture
def progress():
    return Progress(Channel(), Ownership("/usr/lib", ""), print)


def test_a_recorder_in_an_unknown_form_costs_collectives_and_leaves_stacks(progress, monkeypatch, capsys):
    native = SimpleNamespace(
        _dump_fr_trace_json=lambda *_: '{"pg_status": {"0": {}}}', _dump_fr_trace=lambda: b""
    )
    monkeypatch.setattr(probe_compat, "native", lambda: native)
    assert [progress.counters() for _ in range(2)] == [{}, {}]
    taken = [snapshot.take(progress, Ownership("/usr/lib", "")) for _ in range(2)][-1]
    assert taken["ring"] is None and taken["stacks"][0]["frames"]
    printed = [line.partition(":")[0] for line in capsys.readouterr().err.splitlines()]
    assert printed == [
        f"[elasticboard] Cannot observe {what}"
        for what in ("the count of collectives", "recorded collectives")
    ]


def test_each_hook_on_process_groups_stands_alone(progress, monkeypatch, capsys):
    monkeypatch.setattr(probe_compat, "native", SimpleNamespace)
    c10d = SimpleNamespace(destroy_process_group=lambda group=None: "torch's")
    with pytest.raises(AttributeError, match="torch has no _dump_fr_trace"):
        progress.watch_groups(c10d)
    assert (c10d.destroy_process_group(), progress.left_at is not None) == ("torch's", True)
    assert "Cannot observe init_process_group" in capsys.readouterr().err


def test_a_warning_that_cannot_be_printed_does_not_reach_the_script(monkeypatch):
    channel = Channel()
    monkeypatch.setattr(sys, "stderr", None)
    with channel.harmless("anything"):
        raise KeyError
    assert channel.dropped == 1
