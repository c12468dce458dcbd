"""Words a button's confirmation dialog, which says what work the command would lose."""

from elasticboard.events import Verb
from elasticboard.state import Job, current_step, just_in_time_saves, save_registration, unsaved_work
from elasticboard.views.scene import Scene

# The browser fills in {node} and {count} from the fields, as they are at the click.
_QUESTIONS: dict[Verb, str] = {
    "scale": "Scale to {count} nodes? All workers restart.",
    "kill": "Kill {node}? Its processes get SIGKILL.",
    "restart": "Restart {node}? All workers restart.",
    "drain": "Drain {node}? It leaves the job, and the others restart.",
    "freeze": "Freeze {node}? Its processes get SIGSTOP, as if the machine had hung.",
    "exclude": "Exclude {node} until it is readmitted? If it runs workers, all workers restart.",
    "readmit": "Readmit {node}? Its faults are forgotten. If the job has room for it, all workers restart.",
    "stop": "Stop the job? Every node exits, and this cannot be undone.",
}
_FAULTS: tuple[Verb, ...] = ("kill", "freeze")  # the workers get no notice of these
_NOT_ALWAYS_A_RESTART: tuple[Verb, ...] = ("freeze", "exclude", "readmit")


def _last_try_went_wrong(job: Job) -> bool:
    """Whether the latest save by all ranks has failed, or was passed over with these very workers."""
    together = [save for save in just_in_time_saves(job) if save.survivor is None and save.reason != "fault"]
    tried = [save for save in together if save.outcome != "skipped" or save.round == job.round_number]
    return bool(tried) and tried[-1].outcome != "saved"


def _cost(scene: Scene, verb: Verb) -> str:
    """Returns the sentence on what the command would lose."""
    job, registered = scene.job, save_registration(scene.job)
    if not current_step(job):  # it has made no step yet, or has no optimizer by which to count them
        return "Any work since the last checkpoint is lost."
    if not (unsaved := unsaved_work(job)):
        return "Nothing is lost so far: the latest step is saved."
    if registered and registered.lacks_step:
        registered = None
    is_planned = verb not in _FAULTS and scene.moment.state != "hung"  # a hung job reaches no step boundary
    if registered and is_planned and _last_try_went_wrong(job):
        return f"Tries to save first, which went wrong last time. If it does again, this loses {unsaved}."
    if registered and is_planned and scene.moment.state == "running":
        return "Saves first."
    if registered and is_planned:
        return f"Saves first, if the step ends in time. Otherwise this loses {unsaved}."
    has_survivor = verb not in _FAULTS or bool(job.round and len(job.round.members) > 1)
    if registered and registered.survivor_saves and has_survivor:
        return f"One rank tries to save first. If it cannot, this loses {unsaved}."
    return f"{'A restart' if verb in _NOT_ALWAYS_A_RESTART else 'This'} loses {unsaved}."


def question(scene: Scene, verb: Verb, node: str) -> str | None:
    """Returns the text of a command's confirmation dialog, or None if it needs none."""
    if verb not in _QUESTIONS:
        return None
    asked = "Restart all workers?" if verb == "restart" and not node else _QUESTIONS[verb]
    return f"{asked} {_cost(scene, verb)}"
