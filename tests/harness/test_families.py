"""Chains and itineraries."""

from itertools import product

import pytest

from rolltap.harness.tasks.load import GENERATORS, load_tasks
from rolltap.harness.tasks.settings import FAMILIES, TaskSettings
from rolltap.traces.rewards import reward_of
from rolltap.verifiers.base import Submission


def tasks_of(source, **more):
    return load_tasks(TaskSettings(source=source, train=1, validation=1, heldout=4, **more))["heldout"]


def test_every_family_has_a_generator():
    assert tuple(GENERATORS) == FAMILIES


async def test_a_chain_needs_every_link(scorer):
    for task in tasks_of("chains", lengths=(1, 2, 8, 60)):
        links = task.reference.answer.splitlines()
        assert len(links) == task.max_turns == task.data["length"]
        for answer, expected in ((links, 1), (links[1:], 0), (links[:-1], 0)):
            assert (
                reward_of((await scorer.score_submission(task, Submission(answer="\n".join(answer)))).scores)
                == expected
            )


def test_z3_agrees_with_a_search_of_all_itineraries():
    for task, rules in zip(tasks_of("itineraries"), (0, 1, 2, 3), strict=True):
        [allocation], passed = task.verifiers, 0
        for cities in product(*allocation.options.values()):
            plan = dict(zip(allocation.options, cities, strict=True))
            holds = all((plan[rule.first] == plan[rule.second]) == rule.same for rule in allocation.rules)
            assert (allocation._fault(", ".join(map(": ".join, plan.items()))) is None) == holds
            passed += holds
        assert len(allocation.rules) == rules and (passed == 8) == (not rules)
        assert allocation._fault(task.reference.answer) is None and allocation._fault(task.instruction)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        ("Monday: {2}. No: on **monday** we visit {0}.\n- Tuesday - {1}", None),
        ("Monday, Tuesday: {1}", "it gives Monday none"),
        ("Monday: Atlantis) (assert false), Tuesday: {1}", "it gives Monday none"),
        ("Monday: {2}, Tuesday: {1}", "these cannot all hold: Monday is"),
    ],
)
def test_an_itinerary_is_read_as_people_write_it(answer, fault):
    allocation = next(
        t.verifiers[0]
        for t in tasks_of("itineraries", days=2, couplings=(0,))
        if len({*sum(t.verifiers[0].options.values(), ())}) == 3
    )
    monday, tuesday = allocation.options.values()
    found = allocation._fault(answer.format(monday[0], tuesday[0], *(set(tuesday) - set(monday))))
    assert found is None if fault is None else found.startswith(fault)
