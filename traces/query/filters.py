"""Which episodes to take. The command line's flags, the viewer's links and the Python reader all use these names."""

import re
from contextlib import suppress
from datetime import timedelta
from difflib import get_close_matches
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from rolltap.core.errors import RolltapError
from rolltap.traces.failures.kinds import KINDS
from rolltap.traces.phases import EVALUATION_PATTERN, Phase
from rolltap.traces.query.summary import SUSPICIONS
from rolltap.traces.types import EpisodeStatus, FindingKind, Origin, Tier, now

ANY = "any"
_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_NUMBERS = {"min_reward": float, "max_reward": float, "step": int, "weight_version": int}
# A phase's name without its case, and without the marks between its words: "Held-out" is "heldout".
_BARE_PHASE = r"regexp_replace(lower({}), '[-_ ]+(\D)', '\1', 'g')"
CHOICES: dict[str, tuple[str, ...]] = {
    "evaluation": ("include", "exclude", "only"),
    "status": get_args(EpisodeStatus),
    "origin": get_args(Origin),
    "outcome": ("passed", "failed", "unscored"),
    "tier": get_args(Tier),
    "finding": (ANY, *get_args(FindingKind)),
    "failure": tuple(name for name, kind in KINDS.items() if kind.by != "judge"),
    "suspect": (ANY, *SUSPICIONS),
}


def _help(text: str) -> Meta:
    return Meta(description=text)


class Filter(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Conditions on episodes. An episode must meet all that are given."""

    episode: Annotated[tuple[str, ...] | None, _help("A whole id. It may be repeated.")] = None
    task: Annotated[str | None, _help("A task's id, or its start up to a /. * stands for any text.")] = None
    group: Annotated[str | None, _help("A group's id.")] = None
    phase: Annotated[str | None, _help("A run's phase, such as train, validation or heldout.")] = None
    evaluation: Annotated[str | None, _help("Evaluation episodes, which training exports exclude by default")] = None
    step: Annotated[_Count | None, _help("A run's step.")] = None
    status: Annotated[str | None, _help("How it ended")] = None
    origin: Annotated[str | None, _help("Where its replies came from")] = None
    outcome: Annotated[str | None, _help("By its true success")] = None
    min_reward: Annotated[float | None, _help("A reward of at least this.")] = None
    max_reward: Annotated[float | None, _help("A reward of at most this.")] = None
    tier: Annotated[str | None, _help("The tier that decided its reward")] = None
    finding: Annotated[str | None, _help("A finding of this kind")] = None
    failure: Annotated[str | None, _help("The first kind of failure that the rules find")] = None
    failure_group: Annotated[str | None, _help("A group's id, as `traces failures` prints it.")] = None
    suspect: Annotated[str | None, _help("A reason to doubt its reward")] = None
    weight_version: Annotated[_Count | None, _help("The weights that sampled it.")] = None
    older_than: Annotated[str | None, _help("Nothing was recorded of it for so long, as in 90m, 12h or 30d.")] = None
    search: Annotated[str | None, _help("Text in its ids, messages, evidence or confessions, in either case.")] = None


def read_filter(given: dict[str, Any]) -> Filter:
    """Check and convert a user's filters. Numbers may come as text."""
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        if name not in Filter.__struct_fields__:
            near = get_close_matches(name, Filter.__struct_fields__, 1)
            hint = f" Did you mean {near[0]}?" if near else ""
            raise RolltapError(f"{name}: no such filter.{hint}")
        is_nan = name.endswith("_reward") and str(value).strip().lower().lstrip("+-") == "nan"
        if value == "" or is_nan:  # an unset shell variable must not choose everything
            raise RolltapError(f"{name}: {value!r} is no value")
        if isinstance(value, str):
            given[name] = _respelt(name, value)
        if name in CHOICES and given[name] not in CHOICES[name]:
            raise RolltapError(f"{name}: {value!r} is not one of {', '.join(CHOICES[name])}")
    if isinstance(given.get("episode"), str):
        given["episode"] = [given["episode"]]
    try:
        chosen = msgspec.convert(given, Filter, strict=False)
        msgspec.json.encode(chosen)  # raises on text that is not valid Unicode
    except (msgspec.ValidationError, UnicodeError) as error:
        message = re.sub(r"(.*) - at `\$\.(\w+).*", r"\2: \1", str(error))  # "why - at `$.name`" to "name: why"
        raise RolltapError(message.replace(" | null", "")) from error
    conditions(chosen)  # raises on a bad `older_than`
    return chosen


def _respelt(name: str, text: str) -> object:
    """Read a choice or a number as people write it, such as "Cut off" or ".5". Any other text stays as it is."""
    if name in CHOICES:
        return re.sub(r"[- ]", "_", text.strip().lower())
    if name in _NUMBERS:
        with suppress(ValueError):
            return _NUMBERS[name](text)
    return text


def for_training(chosen: Filter) -> Filter:
    """Exclude evaluation episodes, unless the filter asks for them or names one of their phases."""
    phase = chosen.phase or ""
    as_stored = re.sub(r"[-_ ]+", "-", phase.lower()).replace("held-out", "heldout")
    if chosen.evaluation or Phase(phase).is_evaluation or Phase(as_stored).is_evaluation:
        return chosen
    return replace(chosen, evaluation="exclude")


def conditions(chosen: Filter) -> list[tuple[str, list[object]]]:
    """Translate a filter to SQL conditions on `summary`, each with its parameters, but for search and failures."""
    found: list[tuple[str, list[object]]] = []

    def add(sql: str, value: object) -> None:
        if value is not None:
            found.append((sql, [value] * sql.count("?")))

    if chosen.episode is not None:
        add("episode_id IN (SELECT unnest(?::VARCHAR[]))", list(chosen.episode))
    if chosen.task is not None:
        escaped = re.sub(r"[\\%_]", r"\\\g<0>", chosen.task)
        like = escaped.replace("*", "%").removesuffix("/")
        add(r"task_id || '/' LIKE ? ESCAPE '\'", f"{like}/%")
    add("group_id = ?", chosen.group)
    add(f"{_BARE_PHASE.format('phase')} = {_BARE_PHASE.format('?')}", chosen.phase)
    for name in ("step", "status", "origin", "tier"):
        add(f"{name} = ?", getattr(chosen, name))
    if chosen.evaluation == "only":
        add("regexp_full_match(phase, ?)", EVALUATION_PATTERN)
    elif chosen.evaluation == "exclude":
        add("phase IS NULL OR NOT regexp_full_match(phase, ?)", EVALUATION_PATTERN)
    add(_OUTCOMES.get(chosen.outcome, ""), chosen.outcome)
    add("reward >= ?", chosen.min_reward)
    add("reward <= ?", chosen.max_reward)
    for column, value in (("findings", chosen.finding), ("suspect", chosen.suspect)):
        add(f"len({column}) > 0" if value == ANY else f"list_contains({column}, ?)", value)
    add("? BETWEEN first_version AND last_version", chosen.weight_version)
    add("epoch(updated_at) < ?", chosen.older_than and now().timestamp() - _age(chosen.older_than).total_seconds())
    return found


_OUTCOMES: dict[str | None, str] = {
    "passed": "success IS NOT NULL AND NOT failed",
    "failed": "failed",
    "unscored": "reward IS NULL",
}


def _age(text: str) -> timedelta:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])", text.strip())
    if not match:
        raise RolltapError(f"older_than: {text!r} is not a number with s, m, h, d or w, such as 30d")
    amount, unit = match.groups()
    return timedelta(**{_UNITS[unit]: float(amount)})
