"""A rank that goes on issuing collectives, but makes no step."""

import pytest

from agent_plugin.monitor.loops import loops_around
from agent_plugin.monitor.pace import Pace
from agent_plugin.monitor.pulses import rank_pulse
from agent_plugin.monitor.tick import Tick
from agent_plugin.monitor.worker import Worker
from tests.monitor.source import Source

SCRIPT = """
def next_batch():
    while True:  # fill
        play()  # play

def validate():
    for batch in loader:  # batches
        while not done:  # generate
            reduce(batch)  # reduce

@torch.no_grad()
def test():
    next_batch()  # test

def collect():
    while len(buffer) < 8:  # collect
        with torch.no_grad():
            act()  # act

while True:
    for micro_batch in range(4):
        next_batch()  # fetch
    if skip():  # skip
        continue
    optimizer.step()  # step
    validate()  # validate
    with torch.inference_mode():
        collect()  # inference
        library.evaluate()  # library
    collect()  # rollout
    test()  # decorated
"""


class Rank:
    """Ticks four times a second, with a collective each time unless told otherwise."""

    def __init__(self, folder):
        self.source = Source(folder, SCRIPT)
        self.worker = Worker("1-0", 1, 0, Pace(0.0))
        self.now, self.step, self.enqueued, self.replays = 0.0, 0, 0, 0

    def run(self, seconds, *labels, steps=0, collectives=1, replays=0, **fields):
        for _ in range(int(4 * seconds)):
            self.now += 0.25
            self.step, self.replays = self.step + steps, self.replays + replays
            self.enqueued += collectives
            tick = Tick(
                step=self.step,
                replays=self.replays,
                enqueued=self.enqueued,
                user_frames=self.source.stack(*labels),
                step_frames=self.source.stack("step") if self.step else (),
                importing=False,
                **fields,
            )
            self.worker.add_tick(tick, self.now)
        return rank_pulse(self.worker, self.now).drought


@pytest.fixture
def rank(tmp_path):
    rank = Rank(tmp_path)
    rank.run(5, "play", "fetch", steps=1)
    return rank


@pytest.mark.parametrize(
    ("stack", "loop", "kind", "evaluating"),
    [
        (("play", "fetch"), "fill", "open", False),  # although every step has passed through that loop
        (("skip",), None, "training", False),
        (("reduce", "validate"), "batches", "counted", False),
        (("act", "collect", "rollout"), "collect", "open", False),
        (("act", "inference"), "collect", "open", True),
        (("play", "test", "decorated"), "fill", "open", True),
        (("library",), None, "training", True),
    ],
)
def test_a_drought_names_the_loop_that_holds_the_rank(rank, stack, loop, kind, evaluating):
    drought = rank.run(12, *stack)
    assert (drought.seconds, drought.collectives, drought.where.line) == (12, 48, rank.source.line(stack[0]))
    assert (drought.loop and drought.loop.line) == (loop and rank.source.line(loop))
    assert (drought.loop_kind, drought.evaluating) == (kind, evaluating)


def test_eval_mode_makes_any_loop_an_evaluation(rank):
    assert rank.run(60, "play", "fetch", evaluating=True).evaluating


def test_it_begins_after_ten_seconds_and_ends_with_a_step_whose_gap_becomes_usual(rank):
    assert rank.run(9, "skip") is None
    assert rank.run(21, "skip").usual == 0.2
    assert rank.run(1, "step", steps=1) is None
    assert rank.run(12, "skip").usual == 30.2


def test_it_ends_when_the_collectives_do(rank):
    assert rank.run(12, "skip")
    assert rank.run(4, "skip", collectives=0) is None


def test_a_slow_loop_is_a_drought_also_between_its_collectives(rank):
    for _ in range(4):
        rank.run(0.25, "play", "fetch")
        drought = rank.run(5, "play", "fetch", collectives=0)
    assert drought.loop_kind == "open"


def test_barriers_around_a_long_save_are_no_drought(rank):
    rank.run(0.5, "skip")
    rank.run(20, "skip", collectives=0)
    assert rank.run(0.75, "skip") is None


def test_graph_replays_and_scripts_with_no_steps_have_none(rank, tmp_path):
    assert rank.run(30, "skip", replays=1) is None
    assert Rank(tmp_path).run(30, "skip") is None


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("for i in itertools.count():\n  f()  # here", ["open"]),
        ("for i, b in enumerate(cycle(loader)):\n  f()  # here", ["open"]),
        ("for i, b in zip(range(9), cycle(loader)):\n  f()  # here", ["counted"]),
        ("for b in iter(queue.get, None):\n  f()  # here", ["open"]),
        ("def g():\n  while True:\n    yield 1\nfor b in g():\n  f()  # here", ["open"]),
        ("while i < n:\n  f()  # here\n  i += 1", ["counted"]),
        ("while i < n:\n  if f():  # here\n    continue\n  i += 1", ["open"]),
        ("while have < n:\n  have += f()  # here", ["open"]),
        ("total = sum(f(b) for b in loader)  # here", ["counted"]),
        ("for b in loader:\n  pass\nelse:\n  f()  # here", []),
        ("while True:\n  def g():\n    f()  # here", []),
        ("while True:\n  match x:\n    case 1:\n      for b in c:\n        f()  # here", ["open", "counted"]),
        ("while True (:  # here", []),
    ],
)
def test_kinds_of_loop(tmp_path, text, kinds):
    source = Source(tmp_path, text)
    assert [loop.kind for loop in loops_around(str(source.path), source.line("here"))] == kinds
