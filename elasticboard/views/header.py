"""Shows the job's name, state and main figures, and warns if they are out of date."""

from elasticboard.events.text import format_duration, plural
from elasticboard.state import current_step, goodput, skipped_steps, step_rate
from elasticboard.views.markup import Content, Html, join, tag
from elasticboard.views.parts import STATE_TONES, Tone, date_and_clock, link, pill, sign
from elasticboard.views.scene import Scene

LAGGING_AFTER = 5.0  # seconds without a record; pulses come every second


def format_rate(rate: float) -> str:
    """Returns a step rate as steps per second, or as time per step where steps are slow."""
    if 0 < rate < 0.5:
        return f"{format_duration(1 / rate)}/step"
    return f"{rate:.1f}/s" if 0 < rate < 100 else f"{rate:,.0f}/s"


def _figure(name: str, value: Content, tip: str) -> Html:
    return tag("div", tag("dt", name), tag("dd", value), data_tip=tip)


def header(scene: Scene) -> Html:
    """Returns the job's name, state and headline figures."""
    job, state = scene.job, scene.moment.state
    useful = goodput(job)
    # Until new workers have loaded a checkpoint or made a step, nobody knows where they will go on.
    known = (state in ("running", "stalled", "hung") or scene.over) and not (
        job.round and job.round.under_way_since
    )
    step = current_step(job) or (0 if known else "–")
    skipped = skipped_steps(job)
    budget = tag("small", f" of {job.config.max_restarts}") if job.config else None
    nodes = tag("small", f" on {plural(len(job.round.members), 'node')}") if job.round else None
    figures: tuple[Html, ...] = (
        _figure("Rendezvous", f"v{job.round_number}" if job.round else "–", "The rendezvous version"),
        _figure("World size", (job.world_size, nodes) if job.round else "–", "Ranks in this version"),
        _figure("Restarts", (job.restarts, budget), "Used of --max-restarts. Resizing is free."),
        _figure(
            "Step",
            (step, bool(skipped) and tag("small", f" {skipped:,} skipped")),
            "The script's step, counted across restarts",
        ),
        _figure("Step rate", "–" if scene.over else format_rate(step_rate(job)), "Optimizer steps a second"),
        _figure(
            "Goodput",
            "–" if useful is None else f"{useful:.0%}",
            "The share of the job's life that went into steps that were kept",
        ),
    )
    if read := job.imported:  # the files tell nothing of steps
        size = f"{'' if read.sized else '≥ '}{job.world_size}" if job.world_size else "–"
        version = figures[:1] if job.round_number > 1 else ()
        figures = (*version, _figure("World size", size, "As far as the files tell"))
    return tag(
        "div.header",
        tag("div.title", tag("h1", job.name, data_tip=job.name), tag("span.id", job.id)),
        tag("div.state", pill(STATE_TONES[state], state), role="status"),
        tag("dl.figures", figures),
        data_key="header",
    )


def notice(tone: Tone, *content: Content) -> Html:
    return tag(f"div.notice.{tone}", sign(tone), tag("span", *content))


def notices(scene: Scene) -> Html:
    """Returns the banners that say that the picture is a replay, stale or incomplete."""
    job, found = scene.job, []
    silence = scene.now - job.heard
    if scene.replaying:
        back = link(scene, "Back to the present", time=None)
        found.append(notice("meet", f"Replay: the job as it was at {date_and_clock(scene.now)}. ", back))
    elif read := job.imported:
        found.append(notice("idle", " ".join((f"{read.describe()}.", *read.notes))))
    elif job.writers and not scene.moment.finished and silence > LAGGING_AFTER:
        text = f"Stale: nothing has reached the log for {format_duration(silence)}. This is how things stood"
        found.append(notice("wait", f"{text} at {date_and_clock(job.heard)}."))
    if job.mode == "attach":
        found.append(notice("idle", "Attached from outside: stacks only, and no steps or collectives."))
    if job.damaged:
        found.append(notice("idle", f"{plural(job.damaged, 'damaged line')} of the log could not be read."))
    if job.dropped:
        found.append(notice("idle", f"{plural(job.dropped, 'observation')} never reached the log."))
    return join(found)
