"""Keeps what is slow to work out for as long as the job and what the viewer looks at stay the same."""

import functools
from collections.abc import Callable
from typing import TypeVar

from elasticboard.views.scene import Scene

T = TypeVar("T")


def reused(build: Callable[[Scene], T]) -> Callable[[Scene], T]:
    """Makes a function of a scene remember its latest result, which must not depend on the present time."""

    @functools.wraps(build)
    def remembering(scene: Scene) -> T:
        other = scene.versus and (scene.versus.job.id, scene.versus.job.heard)
        key = scene.focus, scene.interactive, other, scene.moment.findings
        known: tuple[object, T] | None = scene.job.memo.get(build.__name__)
        if known is None or known[0] != key:
            known = scene.job.memo[build.__name__] = key, build(scene)
        return known[1]

    return remembering
