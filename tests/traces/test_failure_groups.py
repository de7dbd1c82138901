"""Failures are grouped by what they share, whatever the agent and the verifier."""

import json
import random
from collections import Counter, defaultdict

import pytest
from msgspec.structs import replace

import rolltap
from folders import command, played, write
from rolltap.traces.failures.errors import reported_error
from rolltap.traces.failures.groups import grouped
from rolltap.traces.failures.rules import diagnose
from rolltap.traces.failures.symptoms import Symptoms
from rolltap.traces.types import Call, Message, Metric, Score, Tool, ToolCall, Trace

WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "iris", "jade", "kelp", "lark"]


def word(rng):
    return rng.choice(WORDS) + rng.choice(WORDS)


def prose(rng, complaint):
    opening = rng.choice(["The response", "This answer", "Overall the reply", "The assistant"])
    return f"{opening} covers {word(rng)} and {word(rng)}, but it {complaint} {word(rng)}."


CAUSES = {
    "… is missing": lambda rng: f"'{word(rng)}.txt' is missing",
    "… is empty": lambda rng: f"'{word(rng)} {word(rng)}' is empty",
    "KeyError: …": lambda rng: f"KeyError: '{word(rng)}'",
    "ModuleNotFoundError: No module named 'numpy'": lambda rng: "ModuleNotFoundError: No module named 'numpy'",
    "status 404 from …": lambda rng: f"status 404 from /api/{word(rng)}/{rng.randrange(99)}",
    "status 500 from …": lambda rng: f"status 500 from /api/{word(rng)}",
    "refunded …, where … was owed": lambda rng: f"refunded {rng.random():.2f}, where {rng.randrange(99)} was owed",
    "rows … are out of order": lambda rng: f"rows {rng.sample(range(99), rng.randint(1, 5))} are out of order",
    "reason: no_citation": lambda rng: "reason: no_citation",
    "reason: too_long": lambda rng: "reason: too_long",
    "第…行缺少分号": lambda rng: f"第{rng.randrange(99)}行缺少分号",
    "… it cites no sources for …": lambda rng: prose(rng, "cites no sources for"),
    "… it invents a refund policy about …": lambda rng: prose(rng, "invents a refund policy about"),
}


def names_by_symptoms(failures, usual_flags=()):
    return {own: group.name for own, group in grouped(Counter(failures), set(usual_flags)).items()}


@pytest.mark.parametrize("seed", range(3))
def test_each_planted_cause_becomes_one_group(seed):
    rng = random.Random(seed)
    planted = [(name, Symptoms("unclassified", evidence=say(rng))) for name, say in CAUSES.items() for _ in range(20)]
    names = names_by_symptoms(own for _, own in planted)
    found = defaultdict(set)
    for cause, own in planted:
        found[cause].add(names[own])
    assert all(len(own) == 1 for own in found.values()), found
    assert len(set(names.values())) == len(CAUSES)
    for cause, [name] in found.items():
        assert cause.strip("… ") in name


@pytest.mark.parametrize("seed", range(5))
def test_any_failures_get_the_same_groups_in_any_order_and_none_is_alone(seed):
    rng = random.Random(seed)
    pieces = [*WORDS[:4], "'a b'", "'", "7", "x/y.z", "[", "]", "\0", "…", "{}", "a_b", "the", ":", "é", "\\"]

    def text():
        return " ".join(rng.choices(pieces, k=rng.choice([0, 1, 2, 6])))

    failures = [
        Symptoms(rng.choice(["unclassified", "loop"]), error=text(), evidence=text(), action=rng.choice(["", "a", "b"]))
        for _ in range(200)
    ]
    groups = grouped(Counter(failures), set())
    rng.shuffle(failures)
    assert grouped(Counter(failures), set()) == groups
    sizes = Counter(groups[own] for own in failures)
    assert all(size > 1 or "other" in group.name or not group.named for group, size in sizes.items())
    assert len({group.id for group in sizes}) == len(sizes)


def test_a_bare_verdict_names_no_group():
    verdicts = [f"it answers '{number}', which is wrong" for number in range(30)] + ["Wrong answer."] * 30 + [""] * 30
    groups = grouped(Counter(Symptoms("unclassified", evidence=text) for text in verdicts), set())
    assert not any(group.named for group in groups.values())
    counted = Counter(Symptoms("unclassified", evidence=f"{number % 2} rows are duplicated") for number in range(30))
    assert [group.named for group in grouped(counted, set()).values()] == [True, True]


def test_a_template_and_a_phrase_that_read_alike_are_one_named_group():
    evidence = [f"'{number}.txt' does not hold '{number}'" for number in range(100)]
    evidence += [f"{word} does not hold {word}s" for word in WORDS[:3]]
    [group] = set(grouped(Counter(Symptoms("unclassified", evidence=text) for text in evidence), set()).values())
    assert (group.name, group.named) == ("… does not hold …", True)


def test_a_large_group_is_split_by_the_metrics_that_a_pass_lacks_and_by_its_values():
    def failure(number, label, **metrics):
        evidence = f"it chose the label '{label}' for ticket {number}"
        return Symptoms("unclassified", evidence=evidence, flags=tuple(sorted(metrics.items())))

    failures = [failure(n, ["spam", "urgent"][n % 2], right_label=0, retried=0, polite=1) for n in range(40)]
    failures += [failure(n, f"x{n}", right_label=1, retried=1, polite=1) for n in range(5)]
    assert set(names_by_symptoms(failures, usual_flags=[("retried", 0), ("right_label", 1)]).values()) == {
        "it chose the label 'spam' for ticket …; right_label = 0",
        "it chose the label 'urgent' for ticket …; right_label = 0",
        "it chose the label … for ticket …; retried = 1",
    }


@pytest.mark.parametrize(
    ("result", "error"),
    [
        ("cat: a.txt: No such file or directory", "cat: a.txt: No such file or directory"),
        ("Traceback (most recent call last):\n  File \"a.py\"\n    x()\nKeyError: 'k'\n[exit 1]", "KeyError: 'k'"),
        ("An error occurred while running the tool.", "An error occurred while running the tool."),
        ("main.c:3:1: error: expected ';'\n  int x\n  ^", "main.c:3:1: error: expected ';'"),
        ('{"error": {"message": "no such order"}}', "no such order"),
        ('{"success": false, "message": "sold out"}', "sold out"),
        ("Order 7 was not found", "Order 7 was not found"),
        ('{"error": null, "note": "invalid"}', None),
        ("try:\n    x()\nexcept KeyError:\n    raise ValueError('bad')", None),
        ("error = None\nerror_count = 0", None),
        ("12 passed, 0 failed", None),
        ("", None),
    ],
)
def test_an_error_is_told_from_output_that_only_mentions_one(result, error):
    assert reported_error(result) == error


def with_results(key, *results, score=None):
    """An episode that calls `find` once for each result, and then answers."""
    said = [Message("assistant", tool_calls=(ToolCall("1", "find", f'{{"n": {n}}}'),)) for n in range(len(results))]
    episode, first, *later = played(key, None, said=[*said, "I could not."])
    answers = [
        replace(call, messages=(Message("tool", result, tool_call_id="1"),))
        for call, result in zip(later, results, strict=True)
    ]
    return [episode, replace(first, tools=(Tool("find"),)), *answers, replace(score or Score(value=0), episode_id=key)]


@pytest.mark.parametrize(
    ("results", "error", "omission"),
    [
        (["ok", "Error: no order 7"], "find: Error: no order 7", ""),
        (["Error: no order 7", "ok"], "", ""),
        ([], "", "it called none of its tools"),
    ],
)
def test_only_an_error_that_the_agent_never_got_past_counts(results, error, omission):
    episode, *rows = with_results("e", *results)
    calls = tuple(row for row in rows if isinstance(row, Call))
    _, symptoms = diagnose(Trace(episode, calls, scores=(rows[-1],)))
    assert (symptoms.error, symptoms.omission) == (error, omission)


async def test_the_command_counts_each_group_and_its_filter_selects_just_those_episodes(tmp_path):
    def scored(value, on_time):
        return Score(value=value, metrics=(Metric("on_time", on_time), Metric("retries", 0)))

    await write(
        tmp_path,
        *(with_results(f"lost{number}", f"Error: no order {number}") for number in range(3)),
        *(with_results(f"late{number}", "ok", score=scored(0, on_time=0)) for number in range(2)),
        with_results("odd", "ok"),
        with_results("good", "ok", score=scored(1, on_time=1)),
    )
    groups = json.loads(command("failures", tmp_path, "--json").stdout)["groups"]
    assert [(group["name"], group["episodes"], group["named"]) for group in groups] == [
        ("find: Error: no order …", 3, True),
        ("on_time = 0", 2, True),
        ("unclassified", 1, False),
    ]
    printed = command("failures", tmp_path, "--episode", "lost1").stdout
    assert f"--failure-group {groups[0]['id']}" in printed and "1 (100.0%): find: Error: no order …" in printed
    with rolltap.Traces(tmp_path) as traces:
        for group, start in zip(groups, ["lost", "late", "odd"], strict=True):
            keys = traces.summary(failure_group=group["id"])["episode_id"].to_pylist()
            assert len(keys) == group["episodes"] and group["example"]["episode_id"] in keys
            assert all(key.startswith(start) for key in keys)
        await write(tmp_path, [Score(episode_id="lost0", value=1)])
        assert len(traces.summary(failure_group=groups[0]["id"])) == 2
