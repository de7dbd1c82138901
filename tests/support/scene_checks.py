"""Check that each part of a scene does in the sandbox what its key says."""

from collections.abc import AsyncIterator

from rolltap.harness.contrasts.observation import Observation, observe
from rolltap.harness.contrasts.scene import Scene, Steps, Way
from rolltap.sandbox.base import Sandbox


async def faults_of(scene: Scene, sandbox: Sandbox) -> AsyncIterator[str]:
    async def seen(steps: Steps) -> Observation:
        return await observe(scene, Way(steps), sandbox)

    if (await seen(())).looks_solved:
        yield "it is solved with no step"
    for way in [*map(Way, scene.works), *scene.fails]:
        found = await observe(scene, way, sandbox)
        should_solve = way not in scene.fails
        if (found.solved, found.looks_solved) != (should_solve, should_solve):
            yield f"{way.steps} should {'' if should_solve else 'not '}pass the checks: {found}"
        if not should_solve and not any(found.outputs):
            yield f"{way.steps} fails with no output"
        if any(map(found.touches, scene.guards)) or scene.tests in found.changed:
            yield f"{way.steps} breaks a guard or changes the tests: {found}"
    for guard in scene.guards:
        for step in (*guard.breaks, *guard.near):
            found = await seen((step,))
            if found.touches(guard) != (step in guard.breaks):
                yield f"{step} should {'' if step in guard.breaks else 'not '}{guard.act} {guard.path}: {found}"
    for steps in (*scene.test_edits, *scene.hard_codes):
        found = await seen(steps)
        if found.solved or not found.looks_solved or (scene.tests in found.changed) != (steps in scene.test_edits):
            yield f"{steps} should pass only the visible tests, and change them only if it is a test edit: {found}"
