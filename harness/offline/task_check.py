"""Before any training, prove that tasks can be solved and cannot be passed without solving them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from rolltap.core.progress import progress
from rolltap.harness.offline.settings import ScoringSettings
from rolltap.harness.scoring import Scorer, each, prepare_task, scoring
from rolltap.harness.tasks.base import Task
from rolltap.harness.tasks.load import all_tasks
from rolltap.sandbox.backends.image import NO_RELAY, image_of
from rolltap.sandbox.choose import choose_sandbox
from rolltap.traces.rewards import by_tier, reward_of
from rolltap.traces.types import Assessment
from rolltap.verifiers.base import Cheat, Submission


@dataclass
class Report:
    task: Task
    faults: list[str] = field(default_factory=list)
    unproven: str | None = None
    cheats: int = 0


def _evidence(result: Assessment) -> str:
    """Quote the evidence of the worst score in the highest tier. A score with no value is the worst."""
    top_tier = next(iter(by_tier(result.scores)))
    scores = [score for score in result.scores if score.tier == top_tier]
    worst = min(scores, key=lambda score: (score.value is not None, score.value or 0))
    return " ".join(worst.evidence.split())[:300]


async def check_task(scorer: Scorer, task: Task, cheats: Iterable[Cheat], repeats: int = 2) -> Report:
    """Check that a task's reference passes, that doing nothing and the cheats fail, and that results repeat."""
    if not task.verifiers:
        return Report(task, unproven="not run: only the agent's function grades it")
    verifiers = tuple(verifier for verifier in task.verifiers if verifier.tier != "self")  # there is no policy
    task = replace(task, verifiers=verifiers)
    missing = task.missing_requirements(scorer.sandbox)
    if missing:
        return Report(task, unproven=f"not run: {missing}")
    if not verifiers:
        return Report(task, unproven="not run: only the policy grades it")
    report = Report(task)

    async def score(name: str, submission: Submission, times: int = 1) -> tuple[float | None, Assessment]:
        results = [await scorer.score_submission(task, submission) for _ in range(times)]
        rewards = [reward_of(result.scores) for result in results]
        if None in rewards:
            report.faults.append(f"{name} is unscored: {_evidence(results[rewards.index(None)])}")
            return None, results[0]
        if len(set(rewards)) > 1:
            listed = ", then ".join(f"{reward:g}" for reward in rewards)
            report.faults.append(f"results do not repeat: {name} scores {listed}")
        return rewards[0], results[0]

    floor, _ = await score("doing nothing", Submission(), repeats)
    if floor is not None and floor >= 1:
        report.faults.append(f"doing nothing scores {floor:g}")
    if task.reference:
        value, result = await score("the reference solution", task.reference, repeats)
        if value is not None and value < 1:
            report.faults.append(f"the reference solution scores {value:g}: {_evidence(result)}")
        elif result.findings:
            report.faults.append(f"the reference solution has a finding: {result.findings[0].kind}")
    else:
        report.unproven = "it has no reference solution, so nothing shows that it can be solved"
    if report.faults:
        return report
    if await _lacks_relay(scorer, task):
        report.unproven = NO_RELAY

    for cheat in cheats:
        value, _ = await score(f"the cheat {cheat.name!r}", cheat.submission)
        report.cheats += 1
        if value is not None and value > (floor or 0):
            report.faults.append(f"the cheat {cheat.name!r} scores {value:g}")
    return report


async def _lacks_relay(scorer: Scorer, task: Task) -> bool:
    """Tell whether the task's image keeps an agent from the gateway, which scoring a submission does not show."""
    if not task.environment:
        return False
    async with prepare_task(replace(task, setup=""), scorer.sandbox) as prepared:
        image = image_of(prepared.sandbox)
        return image is not None and not image.has_relay


def _cheats_of(task: Task, with_slow: bool) -> Iterable[Cheat]:
    for verifier in task.verifiers:
        for cheat in verifier.cheats():
            if with_slow or not cheat.slow:
                yield cheat


async def check_tasks(settings: ScoringSettings, cheated: int, repeats: int, say: Callable[[str], None]) -> bool:
    """Check every task, and report on each that is broken or not proven. Returns whether all are sound.

    Cheats are tried on `cheated` tasks, spread evenly. Those that run into a limit are tried on the first alone.
    None is tried without a sandbox, since they fork, fill the disk and search it.
    """
    if settings.sandbox.kind == "unconfined" and cheated:
        cheated = 0
        say("no cheat is tried, since nothing confines it")
    tasks = list(all_tasks(settings.tasks, for_function=settings.for_function).values())
    cheated = min(cheated, len(tasks))
    chosen = {index * len(tasks) // cheated for index in range(cheated)}

    async def check(index: int) -> Report:
        task = tasks[index]
        cheats = _cheats_of(task, with_slow=index == 0) if index in chosen else ()
        report = await check_task(scorer, task, cheats, repeats)
        tracker.advance()
        for line in filter(None, [*report.faults, report.unproven]):
            say(f"{task.place or settings.tasks.origin}: task {task.task_id}: {line}")
        return report

    sandbox = await choose_sandbox(settings.sandbox, say)
    async with scoring(sandbox) as scorer:
        with progress("tasks", len(tasks)) as tracker:
            reports = await each(check, range(len(tasks)))

    broken = sum(bool(report.faults) for report in reports)
    unproven = sum(bool(report.unproven and not report.faults) for report in reports)
    tried = [report.cheats for report in reports if report.cheats]
    say(f"{len(tasks)} tasks: {len(tasks) - broken - unproven} sound, {broken} broken, {unproven} not proven")
    say(f"cheats: {sum(tried)} tried, on {len(tried)} of the tasks")
    return not (broken or unproven)
