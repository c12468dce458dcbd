"""Runs the doctor on one node."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace

from agent_plugin.doctor.background import in_background
from agent_plugin.doctor.meeting_store import CutOff, MeetingStore, open_store, private_store
from agent_plugin.doctor.member import Member
from agent_plugin.doctor.options import Options
from agent_plugin.doctor.reports import Survey
from agent_plugin.doctor.result import Problem, Result
from agent_plugin.doctor.survey import take_survey
from agent_plugin.doctor.tasks import Tasks
from agent_plugin.doctor.workers import Workers
from elasticboard.events.text import format_duration, plural
from elasticboard.system.stderr import warn


def _attend(
    options: Options,
    meeting_store: MeetingStore,
    survey: Future[Survey],
    workers: Workers,
    known: Problem | None = None,
) -> tuple[Member, Result]:
    tasks = Tasks(options, meeting_store, survey, workers)
    member = Member(options, meeting_store, tasks, known)
    try:
        return member, member.attend()
    finally:
        tasks.clean_up()


def _meet(options: Options, survey: Future[Survey], workers: Workers) -> tuple[Member, Result]:
    known = None
    if params := options.rendezvous:
        nodes, wait = plural(options.flags.max_nodes, "node"), format_duration(options.wait)
        warn(f"Checking {nodes}. Waiting up to {wait} for them at {options.endpoint}.")
        try:
            meeting_store = open_store(params, options.flags.node_rank, options.wait)
            return _attend(options, meeting_store, survey, workers)
        except CutOff as cut_off:  # what this node can find out alone may tell why
            known = cut_off.problem(options.node)
    return _attend(replace(options, rendezvous=None), private_store(), survey, workers, known)


@contextlib.contextmanager
def examination(options: Options) -> Iterator[Result]:
    """Checks the nodes and gives the result. Afterwards it waits until the job can safely be started."""
    with contextlib.closing(Workers()) as workers:
        survey = in_background(lambda: take_survey(options, workers))
        member, result = _meet(options, survey, workers)
    try:
        yield result
    finally:
        member.part()
