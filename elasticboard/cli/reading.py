"""The commands that read a log: status, events, diagnose, stacks."""

import argparse
import os
import time

import msgspec

from elasticboard import state
from elasticboard.cli.jobs import others_in_trouble, say_others
from elasticboard.cli.piped import explain_no_verdict, has_new_job, piped_output
from elasticboard.cli.printing import clock, complain, json_head, say, say_json, say_table
from elasticboard.diagnosis import group_stacks
from elasticboard.events import Event, FilesRead, Frame, Kind, NodeAllocated, NodeEnded, NodeQueued, Remark
from elasticboard.events.text import format_bytes, format_duration, format_ranks, plural, printable
from elasticboard.listing.summary import SILENT
from elasticboard.log import Detail, LogError, open_log
from elasticboard.reading.feed import CommandError, Feed, Moment

FOLLOW_EVERY = 0.25  # seconds
STACKS_TIMEOUT = 4.0  # seconds for the other nodes' stacks, once the first has answered
TABLE_ROWS = 64
_NOTHING_WRONG = "Nothing is wrong, as far as the log shows."
_WITHOUT_FINDINGS = {
    "lost": SILENT,
    "succeeded": f"The job ended well. {_NOTHING_WRONG}",
}


def add_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    for run, summary in (
        (status, "summarise a job"),
        (events, "print a job's events"),
        (diagnose, "say what is wrong; exits 1 on an active error"),
        (stacks, "take every rank's stack and group equal ones"),
    ):
        parser = commands.add_parser(run.__name__, help=summary, description=summary)
        parser.set_defaults(run=run)
        parser.add_argument(
            "source",
            nargs="*",
            metavar="SOURCE",
            help="a log (default: $ELASTICBOARD_LOG, else ./elasticboard-logs), "
            "or Flight Recorder dumps or text logs, as files or folders; - is stdin",
        )
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument("--job", metavar="ID", help="default: the newest")
        if run is events:
            parser.add_argument("--follow", "-f", action="store_true", help="go on until the job ends")


def _read(args: argparse.Namespace, detail: Detail = "overview") -> tuple[Feed, Moment]:
    """Opens and reads the job, and warns of damaged lines and of an import's notes."""
    feed = Feed.open(args.source, args.job, detail)
    moment = feed.refresh()
    moment.require_readable()
    if moment.job.damaged:
        complain(f"skipped {plural(moment.job.damaged, 'damaged line')} of the log.")
    for note in moment.job.imported.notes if moment.job.imported else ():
        complain(note)
    return feed, moment


def _headline(moment: Moment) -> str:
    job = moment.job
    if read := job.imported:
        shown_state = "end unknown" if moment.state == "lost" else moment.state
        version = size = ""
        if job.round_number > 1:
            version = f", rendezvous version {job.round_number}"
        if job.world_size:
            size = f", world size {'' if read.sized else 'at least '}{job.world_size}"
        return f"{job.id}: {shown_state}{version}{size}. {read.describe()}."
    return f"{job.id}: {moment.state}, rendezvous version {job.round_number}, world size {job.world_size}"


def _ranks(job: state.Job) -> list[dict[str, object]]:
    if not (round := job.round):
        return []
    pulses, steps = round.rank_pulses, state.rank_steps(job, round)
    return [
        {
            "rank": rank,
            "node": worker.node,
            "host": worker.host,
            "local_rank": worker.local_rank,
            "pid": worker.pid,
            "step": steps[rank],
        }
        | {key: getattr(pulses.get(rank), key, 0) for key in ("collectives", "cpu", "memory")}
        | {"exit": round.exits[rank].how if rank in round.exits else None}
        for rank, worker in sorted(round.workers.items())
    ]


def _say_nodes(moment: Moment) -> None:
    """Prints the excluded nodes, and while the job goes on, the spares and others that do not train."""
    excluded = state.excluded_nodes(moment.job)
    going_on = not (moment.finished or moment.job.imported)
    states = moment.job.node_states(moment.now) if going_on else {}
    absent = state.absent_nodes(moment.job)
    listed_apart = excluded.keys() | absent.keys()
    others = {name: value for name, value in states.items() if value != "active" and name not in listed_apart}
    lists = {
        "Excluded": list(excluded),
        "Waiting as spares": [name for name, value in others.items() if value == "spare"],
        "Nodes": [f"{name} {value}" for name, value in others.items() if value != "spare"],
    }
    for title, names in lists.items():
        if names:
            more = f", and {len(names) - TABLE_ROWS:,} more" if len(names) > TABLE_ROWS else ""
            say(f"{title}: {', '.join(names[:TABLE_ROWS])}{more}")
    for event in list(absent.values())[:TABLE_ROWS]:
        say(event.describe())


def _scheduled(job: state.Job) -> list[dict[str, object]]:
    """Returns the scheduler's latest word on each node, for JSON."""
    phases = {NodeQueued: "queued", NodeAllocated: "running", NodeEnded: "ended"}
    return [
        {"node": name, "id": event.id, "phase": "ended" if job.end else phases[type(event)]}
        | {key: getattr(event, key, "") for key in ("host", "cause", "reason")}
        for name, event in state.scheduled_nodes(job).items()
    ]


def status(args: argparse.Namespace) -> int:
    """Prints a job's state, figures, ranks, incidents and unresolved findings."""
    _, moment = _read(args)
    job = moment.job
    nodes, ranks, incidents = job.node_states(moment.now), _ranks(job), state.incidents(job)
    budget, goodput = job.config.max_restarts if job.config else 0, state.goodput(job)
    step, skipped, saved = state.current_step(job), state.skipped_steps(job), state.last_good_checkpoint(job)
    rate = 0.0 if moment.finished or moment.state == "lost" else state.step_rate(job)
    split, risk = state.time_split(job), state.work_at_risk(job)
    standing = [finding for finding in moment.findings if finding.stands]
    if args.json:
        details = {
            "name": job.name,
            "step": step,
            "skipped_steps": skipped,
            "step_rate": rate,
            "restarts": job.restarts,
            "max_restarts": budget,
            "goodput": goodput,
            "seconds": split,
            "steps_at_risk": risk.steps,
            "checkpoint": {"path": saved[0].path, "step": saved[1]} if saved else None,
            "nodes": [{"node": name, "state": value} for name, value in nodes.items()],
            "scheduled": _scheduled(job),
            "excluded": [
                {"node": name, "grounds": event.grounds, "detail": event.detail, "time": event.time}
                for name, event in state.excluded_nodes(job).items()
            ],
            "ranks": ranks,
            "incidents": incidents,
            "findings": standing,
            "damaged_lines": job.damaged,
            "dropped": job.dropped,
        }
        say_json(json_head(moment) | details)
        return 0
    say(_headline(moment))
    kept = "" if goodput is None else f", goodput {goodput:.0%}"
    if not job.imported:
        of_them = f" ({skipped:,} skipped)" if skipped else ""
        say(f"Step {step:,}{of_them} at {rate:.1f} a second, {job.restarts} of {budget} restarts spent{kept}")
    if goodput is not None:
        parts = (f"{name} {format_duration(part)}" for name, part in split.by_name().items() if part >= 0.05)
        say(f"Time: {', '.join(parts)}")
    if saved:
        since = f", {plural(risk.steps, 'step')} ago" if risk.steps else ""
        say(f"Last good checkpoint: {saved[0].path} (step {saved[1]:,}){since}")
    newest = next(state.checkpoint_sets(job), None)
    if newest and newest.status in ("incomplete", "unfinished"):
        say(f"{newest.status.capitalize()} checkpoint: {newest.path} (step {newest.step:,})")
    _say_nodes(moment)
    if job.dropped:
        say(f"{plural(job.dropped, 'observation')} had to be dropped.")
    if ranks:
        say()
        shown = [
            row | {"memory": format_bytes(int(str(row["memory"]))), "exit": row["exit"] or ""}
            for row in ranks[:TABLE_ROWS]
        ]
        keys = ["rank", "node", "exit"] if job.imported else list(ranks[0])
        say_table(
            [key.replace("_", " ").upper() for key in keys], [[row[key] for key in keys] for row in shown]
        )
        if len(ranks) > TABLE_ROWS:
            say(f"… and {len(ranks) - TABLE_ROWS:,} more; --json lists them all")
    if incidents and not job.imported:
        say()
        say_table(
            ["TIME", "VERSION", "DETECT", "RENDEZVOUS", "FIRST STEP", "STEPS LOST", "INCIDENT"],
            [*map(_incident, incidents[-10:])],
        )
    for finding in standing:
        say(f"\n{finding.label} {finding.summary}")
        if finding.fault and finding.severity != "info":
            say(f"  Fault {finding.fault}")
    return 0


def _incident(incident: state.Incident) -> list[object]:
    phases = (incident.to_detect, incident.to_rendezvous, incident.to_first_step)
    lost = "-" if incident.steps_lost is None else incident.steps_lost
    times = ["-" if seconds is None else format_duration(seconds) for seconds in phases]
    return [clock(incident.time), incident.round, *times, lost, incident.detail[:100]]


def _source_of(event: Event) -> str:
    return "" if isinstance(event, FilesRead) else f"  [{event.read_from or 'inferred'}]"


def events(args: argparse.Namespace) -> int:
    """Prints a job's events, and with --follow those that come until it ends."""
    feed, moment = _read(args, "events")
    printed: set[tuple[str, int]] = set()
    last_pass = not args.follow or bool(moment.job.imported)
    while True:
        for event in moment.job.events if len(moment.job.events) > len(printed) else ():
            if (event.writer, event.seq) not in printed:
                printed.add((event.writer, event.seq))
                if args.json:
                    say_json(
                        {"kind": event.kind, "job": feed.job_id} | msgspec.structs.asdict(event), indent=0
                    )
                else:
                    say(
                        f"{clock(event.time)}  v{event.round:<3} {event.node or 'launcher':<12} "
                        f"{event.describe()}{_source_of(event) if moment.job.imported else ''}"
                    )
        if last_pass:
            return 0
        last_pass = moment.finished
        time.sleep(1.0 if last_pass else FOLLOW_EVERY)
        moment = feed.refresh()


def _has_default_log() -> bool:
    """Whether a log is named by $ELASTICBOARD_LOG, or lies in the working directory."""
    return bool(os.environ.get("ELASTICBOARD_LOG")) or os.path.isdir(open_log().source)


def _read_pipe_or_log(args: argparse.Namespace) -> tuple[Feed, Moment]:
    """Reads what is piped in, unless a source or a job is named. The default log is the last resort."""
    if args.source or args.job:
        return _read(args)
    has_log = _has_default_log()
    with piped_output(has_log) as piped:
        if not piped:
            return _read(args)
        try:
            feed, moment = _read(argparse.Namespace(source=[piped.path], job=None))
        except LogError as error:
            reads_log = has_log and (not piped.in_pipeline or has_new_job())
            explain_no_verdict(reads_log)
            if not reads_log:
                raise LogError(str(error).replace(str(piped.path), "stdin")) from None
            return _read(args)
    if [finding.kind for finding in moment.findings] != [Kind.INCONCLUSIVE]:
        return feed, moment
    reads_log = has_log and has_new_job()
    explain_no_verdict(reads_log)
    return _read(args) if reads_log else (feed, moment)


def diagnose(args: argparse.Namespace) -> int:
    """Prints a job's findings, and without --job names others in trouble. Exits 1 on its own active error."""
    feed, moment = _read_pipe_or_log(args)
    others, read_all = ([], True) if args.job else others_in_trouble(feed.log, feed.job_id)
    if args.json:
        more = {"other_jobs_in_trouble": others} if others else {}
        say_json(json_head(moment) | {"findings": moment.findings} | more)
    else:
        say(_headline(moment))
        for finding in moment.findings:
            say(f"\n{finding.label} {finding}")
        if not moment.findings:
            say(_WITHOUT_FINDINGS.get(moment.state, _NOTHING_WRONG))
        for remark in moment.job.all(Remark) if moment.state == "succeeded" else ():
            if remark.topic == "finished":
                # The script's own last line is weaker evidence than a launcher's, so show it.
                say(f"Its end is read from {remark.read_from}: {printable(remark.text)}")
                break
        say_others(others, read_all, args.source)
    return int(any(finding.active and finding.severity == "error" for finding in moment.findings))


def _fresh_stacks(feed: Feed, before: Moment) -> Moment:
    """Asks every rank for its stack, and returns the job once all have answered or the time is up."""
    old = before.job.round.snapshots if before.job.round else {}
    feed.run("stacks", origin="cli")
    deadline = time.monotonic() + STACKS_TIMEOUT
    while (moment := feed.refresh()).job.round and time.monotonic() < deadline:
        round = moment.job.round
        assert round
        if all(
            round.snapshots.get(rank) is not old.get(rank)
            for rank in round.workers.keys() - round.exits.keys()
        ):
            break
        time.sleep(0.05)
    return moment


def _say_frames(frames: tuple[Frame, ...], indent: str) -> None:
    for frame in reversed(frames):
        say(f"{indent}{frame.file}:{frame.line} in {frame.function}")
        if frame.user and frame.source:
            say(f"{indent}    {frame.source}")


def stacks(args: argparse.Namespace) -> int:
    """Prints every rank's stack, with equal ones grouped."""
    feed, moment = _read(args)
    try:
        moment = moment if moment.job.imported else _fresh_stacks(feed, moment)
    except (CommandError, LogError) as error:
        complain(f"{error} These are the last stacks that the log has.")
    groups = group_stacks(moment.job.round) if moment.job.round else []
    if args.json:
        listed = [
            {
                "ranks": group.ranks,
                "time": group.snapshot.time,
                "frames": group.snapshot.frames,
                "children": group.snapshot.children,
            }
            for group in groups
        ]
        say_json(json_head(moment) | {"stacks": listed})
        return 0
    say(_headline(moment) + ("" if groups else "\nThere are no stacks."))
    for group in groups:
        snapshot = group.snapshot
        last_seen = ", last seen at" if snapshot.via == "sample" else ""
        if moment.job.imported:
            last_seen = f", from {snapshot.read_from}" + ("" if snapshot.frames else " (it has no frames)")
        say(
            f"\n{format_ranks(group.ranks).capitalize()} at {clock(snapshot.time)}{last_seen}, "
            "innermost call last:"
        )
        _say_frames(snapshot.frames, "  ")
        for child in snapshot.children:
            say(f"  Child process {child.pid} of rank {snapshot.rank}:")
            _say_frames(child.frames, "    ")
    return 0
