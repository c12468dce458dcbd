"""Filtering, searching and paging the events."""

import time

import pytest

from elasticboard import events as ev
from elasticboard.views.events import matching
from elasticboard.views.parts import clock
from elasticboard.views.scene import Focus
from tests.board.builder import START, Story, recovered
from tests.board.reading import text


def found(story, search, **focus):
    return matching(story.moment(99).job, Focus(search=search, **focus))


def test_events_are_filtered_by_topic_and_by_every_word():
    assert [event.kind for event in found(recovered(), "", topic="faults")] == ["node_lost"]
    loads = found(recovered(), "LOAD took", topic="checkpoints")
    assert [event.describe() for event in loads] == ["Rank 0's load of /ckpt/model.pt took 500 ms, 2.0 KiB"]


@pytest.mark.parametrize("search", ["rank 1", "Rank  1", "rank1"])
def test_a_rank_finds_its_own_events_and_no_others(search):
    events = found(Story(nodes=12).meet(2), search, topic="workers")
    assert [(event.kind, event.rank) for event in events] == [("worker_started", 1)]


@pytest.mark.parametrize(("rank", "count"), [(0, 1), (1, 0), (4, 1), (7, 1), (8, 0), (12, 1)])
def test_a_rank_is_found_in_a_list_of_ranks(rank, count):
    stall = ev.StallBegan("1", "all_reduce", 8, arrived=(0, 2, 3, 4, 5, 6, 7), missing=(12,))
    story = Story(nodes=13).meet(2).add(9, "node-1", stall)
    assert len(found(story, f"stall rank {rank}")) == count


def test_a_number_in_a_word_counts_whole():
    assert {event.node for event in found(Story(nodes=12).meet(2), "node-1", topic="workers")} == {"node-1"}


@pytest.mark.parametrize("search", ["v2", "version 2", "round 2"])
def test_a_version_finds_the_events_of_its_round(search):
    story = recovered()
    assert found(story, search) == [event for event in found(story, "") if event.round == 2] != []


def test_times_and_dates_are_found_as_the_table_shows_them():
    story, local = recovered(), time.localtime(START)
    assert [event.kind for event in found(story, clock(START + 13))] == ["node_lost"]
    for search in (clock(START)[:5], time.strftime("%Y-%m-%d", local), time.strftime("%b %d", local)):
        assert found(story, search) == found(story, "")
    assert found(story, clock(START + 3600)[:5]) == found(story, "1999-01-01") == []


@pytest.mark.parametrize("search", ["(", "[a", "\\", "rank " + "9" * 400, "v" + "9" * 400, "99:99"])
def test_an_odd_search_finds_nothing(search):
    assert found(recovered(), f"{search} zzz") == []


def test_a_page_of_older_events_stays_put_as_new_ones_come():
    story = Story(nodes=60).meet(2)
    before = text(story.moment(9), "events", before=120).partition("What happened")[2]
    assert text(story.save(9, 1).moment(10), "events", before=120).partition("What happened")[2] == before
