"""What to say of a node that its scheduler has ended."""

from elasticboard import events as ev
from elasticboard.events.kinds import Blame
from elasticboard.state import Job

_ADVICE = {
    "out_of_memory": "Ask for more memory for each node, or use less, as with fewer DataLoader workers.",
    "cannot_start": "Correct what the scheduler objects to, and launch the job again.",
    "exited": "See that node's output. The job's set-up lines, its Python and its folder must work there.",
}


def blame_for_end(event: ev.NodeEnded) -> Blame:
    if event.cause == "node_failure":
        return "node"
    if event.cause == "out_of_memory":  # the scheduler has only enforced the limit that the job asked for
        return "code"
    return "unknown" if event.cause in ("exited", "killed", "cancelled") else "scheduler"


def facts_of_end(event: ev.NodeEnded) -> list[str]:
    facts = []
    if event.id:
        facts.append(f"The scheduler knows it as {event.id}" + (f", on {event.host}." if event.host else "."))
    if event.output:
        facts.append(f"Its output ends with: {event.output}")
    return facts


def advice_on_end(job: Job, event: ev.NodeEnded) -> str:
    if advice := _ADVICE.get(event.cause):
        return advice
    if event.requeued:
        return "It has been submitted again, and rejoins the job when the scheduler starts it."
    if job.end:
        return "Launch the job again. It goes on from the script's last checkpoint."
    return f"`elasticboard restart {event.target}` submits it again."
