"""A scenario's whole way from real agents to its replay. tests/scenarios replays all of them."""

from benchmarks import record


def test_a_scenario_is_judged_recorded_without_a_trace_of_this_machine_and_replayed(site):
    recording = site.folder / "recording.jsonl.xz"
    assert record.record("own_master_port", site.folder / "log", recording) == ""
    assert recording.exists()
