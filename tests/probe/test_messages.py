"""The probe's TypedDicts and the monitor's structs describe the same messages."""

import typing

import pytest
from msgspec.structs import fields

from agent_plugin.monitor import messages as received
from agent_plugin.probe import messages as sent
from elasticboard import events as ev

SHAPES = {name: shape for name, shape in vars(sent).items() if typing.is_typeddict(shape)}
ADDED_BY_MONITOR = {
    "Frame": {"source", "guard"},
    "Stack": {"pid"},
    "Error": {"traceback"},
    "InitCall": {"served"},
    "Answer": {"via", "children", "inside"},
}


@pytest.mark.parametrize("name", sorted(SHAPES.keys() - {"EventFields"}))
def test_both_sides_have_the_same_fields(name):
    hints, struct = typing.get_type_hints(SHAPES[name]), getattr(received, name, None) or getattr(ev, name)
    if "type" in hints and struct.__struct_config__.tag:
        assert typing.get_args(hints.pop("type")) == (struct.__struct_config__.tag,)
    expected = {field.name: field.type for field in fields(struct)}
    assert hints.keys() == expected.keys() - ADDED_BY_MONITOR.get(name, set())
    plain = {key: kind for key, kind in expected.items() if kind in (int, str, bool, float) and key in hints}
    assert {key: hints[key] for key in plain} == plain


def test_every_message_but_the_tick_has_a_shape():
    assert {kind.__name__ for kind in typing.get_args(received.Message)} - SHAPES.keys() <= {"Tick"}


def test_an_entry_has_its_fields_in_the_same_order():
    assert typing.get_args(sent.RecordedEntry) == tuple(
        field.type for field in fields(received.RecordedEntry)
    )


def test_the_fields_of_events_are_those_of_the_log():
    known = {name for kind in typing.get_args(received.ProbeEvent) for name in kind.__struct_fields__}
    added_by_monitor = {*ev.Event.__struct_fields__, "loss"}
    assert sent.EventFields.__annotations__.keys() - {"kind"} == known - added_by_monitor
