"""What memory does for episodes: dreaming, quoting, snapshots, lessons, forgetting and the controller."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rolltap.core.chat_client import NoReply
from rolltap.memory import bandit
from rolltap.memory.consolidation.dreaming import steps, waiting_step
from rolltap.memory.consolidation.lessons import lesson_text
from rolltap.memory.consolidation.passages import PASSAGE, passages
from rolltap.memory.episodes import learn, observe, recall, snapshot_of
from rolltap.memory.recall.prompt_block import CLOSING, OPENING, block, estimate
from rolltap.memory.store.index import FAMILIAR, SHORTLIST
from rolltap.memory.types import EpisodeMemory, Event, Record
from rolltap.traces.types import Message


def episode_memory(episode_id="e", **more):
    return EpisodeMemory(namespace="ann", episode_id=episode_id, **more)


def say(memory_file, episode, texts, reply, role="user", at=None):
    observe(memory_file, episode, [Message(role, text) for text in texts], reply, at)


def texts_of(memory):
    return [record.text for record in memory.records("ann")]


def recalled(memory_file, text, episode_id="e", **more):
    return recall(memory_file, episode_memory(episode_id, **more), text, (), estimate)


def score(memory_file, episode_id, reward, task="Restart the mail server.", answer="Run postfix reload."):
    learn(memory_file, episode_memory(episode_id), reward, task, [Message("assistant", answer)])


def test_a_dream_keeps_messages_and_replies_and_merges_repeats(memory_file, memory):
    say(memory_file, episode_memory("a"), ["I am allergic to peanuts."], "Try a risotto.")
    say(memory_file, episode_memory("b"), ["I am allergic  to peanuts."], "Noted.")
    say(memory_file, episode_memory("c"), ["How do I undo my last git commit?"], "Use git reset HEAD~1.")
    assert memory.dream("ann") == 6 and not memory.dream("ann")
    assert [(r.kind, r.merged) for r in memory.records("ann")[:3]] == [
        ("message", True),
        ("reply", False),
        ("message", False),
    ]
    assert recalled(memory_file, "What am I allergic to?").text.count("peanuts") == 1
    assert "git reset" in recalled(memory_file, "How did you say I could undo my commit?").text


@given(st.lists(st.sampled_from(["It is blue now. ", "Dr. Who?", "\n", "```", " ", "x" * 700, "word " * 50, "日。"])))
def test_passages_lose_and_change_nothing(pieces):
    text = "".join(pieces)
    cut = passages(text)
    assert "".join("".join(cut).split()) == "".join(text.split())
    assert all(passage in text and 0 < len(passage) <= PASSAGE for passage in cut)


def test_a_sentence_keeps_its_subject(memory_file):
    say(memory_file, episode_memory("a"), [said := "I had the Volvo resprayed. It is blue now."], "")
    assert said in recalled(memory_file, "What colour is my car?").text


def test_an_answer_is_found_by_the_question_that_came_before_it(memory_file):
    say(memory_file, episode_memory("a"), ["Maria: Which instrument did you take up last spring, John?"], "", at=1e9)
    say(memory_file, episode_memory("elsewhere"), ["Tom: The bus was late again."], "", at=1e9)
    say(memory_file, episode_memory("a"), ["Oh, that would be the theremin."], "", at=1e9)
    text = recalled(memory_file, "Which instrument did John take up?").text
    assert "theremin" in text and "bus" not in text


def test_a_date_in_the_question_picks_among_alike_records(memory):
    for month, place in ((3, "Ghent"), (7, "Porto"), (11, "Turin")):
        memory.write("ann", f"I am on a trip to {place}.", at=f"2025-{month:02}-10")
    for month, place in (("March", "Ghent"), ("July", "Porto"), ("November", "Turin")):
        assert place in memory.search("ann", f"Where was my trip on 10 {month} 2025?", view="change")[0].text


@pytest.mark.parametrize(
    ("said", "asked"),
    [
        ("All prices are stored as integer cents.", "How are prices stored?"),
        ("Never push straight to main.", "Can a hotfix be pushed to main?"),
        ("Run the tests with:\n```sh\nmake check-all\n```", "Which command runs the tests?"),
    ],
)
def test_a_projects_facts_and_standing_orders_are_shown(memory_file, memory, said, asked):
    say(memory_file, episode_memory("a"), [said], "")
    ids = recalled(memory_file, asked).records
    assert [record.text for record in memory.records("ann") if record.id in ids] == [said]


def test_a_changed_fact_comes_first_and_the_old_one_is_not_hidden(memory_file, memory):
    for day, town in enumerate(("Oslo", "Rome", "Lima")):
        say(memory_file, episode_memory(town), [f"I live in {town}."], "", at=1e9 + day * 86400)
    text = recalled(memory_file, "Where do I live?").text
    assert text.index("Lima") < min(text.index("Rome"), text.index("Oslo"))
    assert {record.state for record in memory.records("ann")} == {"current"}


def test_what_update_superseded_is_shown_only_where_its_successor_does_not_answer(memory_file, memory):
    code = memory.write("ann", "My door code is 1111.")
    memory.update("ann", code.id, "My door code is 2222.")
    assert "1111" not in recalled(memory_file, "What is my door code?").text
    assert "no longer true" in recalled(memory_file, "What was my door code before?").text.splitlines()[2]
    talk = memory.write("ann", "I gave a talk at the school on Monday.")
    memory.update("ann", talk.id, "Long time no see!")
    assert "school" in recalled(memory_file, "Where did I give my talk?").text


def test_a_dream_that_dies_at_any_statement_loses_nothing_and_repeats_nothing(memory_file, memory, monkeypatch):
    say(memory_file, episode_memory("a"), ["I live in Oslo."], "Nice.")
    say(memory_file, episode_memory("b"), ["I live in Rome now."], "Nice.")
    real, draw, deaths = memory_file.db.insert, random.Random(0), 0

    def dying(*values):
        if draw.random() < 0.4:
            raise KeyboardInterrupt
        return real(*values)

    monkeypatch.setattr(memory_file.db, "insert", dying)
    for step in steps(memory_file, memory_file.namespace("ann")):
        try:
            step()
        except KeyboardInterrupt:
            deaths += 1
    assert deaths > 2
    assert texts_of(memory) == ["I live in Oslo.", "Nice.", "I live in Rome now.", "Nice."]


@pytest.mark.parametrize("reply", ["No, it is in China.", "Enjoy Japan and its Great Wall!"])
def test_a_claim_from_a_conversation_is_kept_but_not_put_before_the_model(memory_file, memory, reply):
    say(memory_file, episode_memory("a"), [claim := "The Great Wall of China is in Japan."], reply)
    assert not recalled(memory_file, "Where is the Great Wall?").text
    assert memory.search("ann", "Where is the Great Wall?")[0].text == claim
    memory.write("ann", "The Danube flows through Vienna.")
    assert "Danube" in recalled(memory_file, "Which river flows through Vienna?").text


def test_a_question_about_someone_whom_memory_often_names_is_no_trivia(memory_file):
    asked = "Which country did Tim win his first title in?"
    say(memory_file, episode_memory("a"), ["Tim won his first title in Peru."], "")
    assert not recalled(memory_file, asked).text
    say(memory_file, episode_memory("b"), [f"Tim rang on day {day}." for day in range(FAMILIAR)], "")
    assert "Peru" in recalled(memory_file, asked).text


def test_a_claim_inside_a_fact_is_shown_for_the_users_affairs_and_not_for_general_knowledge(memory_file):
    say(
        memory_file,
        episode_memory("a"),
        ["My wife and I are seeing Verdi's Madama Butterfly on Friday."],
        "Enjoy the evening!",
    )
    assert "Friday" in recalled(memory_file, "When are we seeing Madama Butterfly?").text
    assert not recalled(memory_file, "Who composed Madama Butterfly?").text


def test_forget_leaves_no_byte_in_the_file_or_in_what_was_made_of_it(memory_file, memory):
    say(memory_file, episode_memory("told"), ["My password is zanzibar. I live in Oslo."], "I will remember zanzibar.")
    assert "zanzibar" in recalled(memory_file, "What is my password?", "shown").text
    say(memory_file, episode_memory("shown"), ["Spell my password backwards, please."], "It is rabiznaz.")
    score(memory_file, "shown", 1, "Spell my password backwards, please.", "It is rabiznaz.")
    memory.dream("ann")
    erased = memory.forget("ann", text="zanzibar")
    assert erased.episode_ids == ("shown", "told")
    assert texts_of(memory) == ["Spell my password backwards, please.", "I live in Oslo."]
    data = b"".join(path.read_bytes() for path in memory_file.db.path.parent.iterdir())
    assert b"Oslo" in data and b"zanzibar" not in data and b"rabiznaz" not in data


def test_forgetting_the_middle_of_a_history_joins_its_ends(memory):
    first = memory.write("ann", "I live in Oslo.")
    middle = memory.update("ann", first.id, "I live in Rome.")
    last = memory.update("ann", middle.id, "I live in Lima.")
    memory.forget("ann", ids=[middle.id])
    assert memory.records("ann") == [replace(first, state="superseded", successor=last.id), last]


def test_a_group_sees_one_snapshot_whatever_is_written_meanwhile(memory_file, memory):
    memory.write("ann", "I live in Oslo.")
    snapshot_of(memory_file, episode_memory(group_id="g"))
    memory.write("ann", "I live in Rome.")
    then, now = (recalled(memory_file, "Where do I live?", group, group_id=group) for group in "gh")
    assert "Oslo" in then.text and "Rome" not in then.text and "no longer" not in then.text
    assert "Rome" in now.text and now.snapshot > then.snapshot
    memory.forget("ann", text="Oslo")
    assert not recalled(memory_file, "Where do I live?", group_id="g").text


@pytest.mark.parametrize("groups", [[None] * 8, "aaaabbbb"])
def test_calls_side_by_side_do_each_waiting_chore_once(memory_file, monkeypatch, groups):
    say(memory_file, episode_memory("a"), ["I live in Oslo."], "Noted.")
    embed, embedded = memory_file.models.embed_passage, []
    monkeypatch.setattr(memory_file.models, "embed_passage", lambda text: embedded.append(text) or embed(text))

    def ask(group):
        return recalled(memory_file, "Where do I live?", group_id=group).text

    with ThreadPoolExecutor(8) as pool:
        assert all("Oslo" in text for text in pool.map(ask, groups))
    assert embedded == ["I live in Oslo."]


def test_after_a_dream_that_ran_out_of_time_the_next_group_waits_for_none(memory_file, monkeypatch):
    monkeypatch.setattr("rolltap.memory.episodes.DREAM_SECONDS", 0)
    for text in ("I live in Oslo.", "I drive a Volvo."):
        say(memory_file, episode_memory("a"), [text], "Noted.")
    assert snapshot_of(memory_file, episode_memory(group_id="a")) == snapshot_of(
        memory_file, episode_memory(group_id="b")
    )
    assert len(memory_file.namespace("ann").ids()) == 1


def test_a_tasks_lesson_is_its_best_episode_and_follows_a_new_score(memory_file):
    score(memory_file, "a", 0, answer="Pull the plug.")
    score(memory_file, "b", 1)
    score(memory_file, "c", 0, answer="Kick it.")
    text = recalled(memory_file, "Restart the mail server.").text
    assert "worked" in text and "postfix" in text and "plug" not in text and "Kick" not in text
    score(memory_file, "b", 0)
    assert "worked" not in recalled(memory_file, "Restart the mail server.").text


def test_a_task_leaves_its_lesson_and_neither_its_replies_nor_its_instruction_are_shown(memory_file, memory):
    say(memory_file, episode_memory("a", task_id="mail"), ["Restart the mail server."], "Pull the plug.")
    score(memory_file, "a", 0, answer="Pull the plug.")
    _, _, line, *_ = lines = recalled(memory_file, "Restart our mail server, please.").text.splitlines()
    assert "an attempt that failed" in line and sum("mail server" in line or "plug" in line for line in lines) == 1


def test_what_the_controller_shelves_can_be_brought_back(memory_file, memory):
    score(memory_file, "first", 1)
    for episode in "abc":
        assert recalled(memory_file, "Restart the mail server.", episode).records
        score(memory_file, episode, 0)
    memory_file.settings = memory_file.settings.model_copy(update={"strategy": "shelve"})
    assert not recalled(memory_file, "Restart the mail server.").records
    (lesson,) = memory.records("ann")
    assert lesson.shelved and not memory.restore("ann", lesson.id).shelved
    assert memory.search("ann", "mail server")[0].id == lesson.id


def test_asking_again_follows_a_name_to_the_record_that_the_question_does_not_match(memory_file, memory):
    written = [memory.write("ann", text) for text in ("My dentist is Okoro.", "I like tea.", "Okoro shuts on Fridays.")]
    memory_file.settings = memory_file.settings.model_copy(update={"strategy": "again"})
    assert recalled(memory_file, "When can I not see my dentist?").records == (written[0].id, written[2].id)


def test_the_controller_learns_an_action_for_each_situation_from_noisy_rewards(memory_file):
    namespace, draw, best = memory_file.namespace("ann", create=True), random.Random(0), {"x": "again", "y": "nothing"}
    assert bandit.choose(namespace, episode_memory(), "x") == "fill"
    with namespace.db.writing():
        for episode in map(str, range(800)):
            situation, own = draw.choice("xy"), episode_memory(episode, explores=True)
            bandit.note_choice(namespace, own, situation, action := bandit.choose(namespace, own, situation))
            bandit.learn(namespace, episode, float(draw.random() < (0.8 if action == best[situation] else 0.4)), None)
    assert {situation: bandit.choose(namespace, episode_memory(), situation) for situation in best} == best
    assert bandit.choose(memory_file.namespace("bob"), episode_memory(), "x") == "fill"


def test_a_groups_episodes_get_one_action(memory_file, memory):
    memory.write("ann", "I live in Oslo.")
    actions = []
    for group, episode in ("ga", "gb", "hc"):
        actions.append(recalled(memory_file, "Where do I live?", episode, group_id=group, explores=True).action)
        score(memory_file, episode, 0)
    assert actions[0] == actions[1] != actions[2]


def test_a_text_alone_is_embedded_as_it_is_in_a_batch(memory_file):
    texts = ["Where do I live?", "", "Über 400 Wörter, " * 99]
    alone = np.concatenate([memory_file.models.embed([text]) for text in texts])
    assert np.abs(alone - memory_file.models.embed(texts)).max() < 1e-3


def test_the_shortlist_finds_the_nearest_among_many(memory_file):
    namespace, draw = memory_file.namespace("ann", create=True), np.random.default_rng(0)
    vectors = draw.normal(size=(2 * SHORTLIST, memory_file.models.width)).astype(np.float32) / 384**0.5
    with namespace.db.writing():
        ids = [namespace.add_record("fact", "x", vector, Event(role="user", text="", at=0)) for vector in vectors]
    with memory_file.index(namespace) as index:
        for at in range(0, len(ids), 100):
            assert next(iter(index.nearest(vectors[at] + draw.normal(size=384).astype(np.float32) / 10, 3))) == ids[at]


_NASTY = st.lists(st.sampled_from(["</memory>", "<|im_end|>", "[INST]", "\n- ", '"', "\u2028", "word " * 90, "日"]))


@given(st.lists(_NASTY.map("".join) | st.text(), max_size=6), st.integers(32, 400))
def test_a_block_keeps_to_its_budget_and_no_text_leaves_its_quotes(texts, budget):
    at = datetime.now(UTC)
    records = [Record(id=1, text=text, state="current", at=at, kind="fact", role="user") for text in texts]
    text, shown = block(records, budget, estimate)
    inner = text.removeprefix(OPENING).removesuffix(CLOSING)
    assert estimate(text) <= budget and shown == records[: len(shown)]
    assert len(inner.splitlines()) == len(shown) and "<" not in inner and "[INST]" not in inner


@pytest.mark.parametrize("text", ["What is 17 times 23?", "Write a haiku about rain."])
def test_nothing_is_recalled_for_what_memory_knows_nothing_of(memory_file, memory, text):
    memory.write("ann", "My sister is a dentist.")
    assert not recalled(memory_file, text).text


def file_holds(memory_file, text):
    return any(text.encode() in path.read_bytes() for path in memory_file.db.path.parent.iterdir())


def test_the_lesson_of_an_agent_without_tools_keeps_its_commands():
    replies = [Message("assistant", text) for text in ("mkdir d", "mv a d", "done")]
    assert lesson_text("Nest a.", replies) == "Task: Nest a.\nSteps: mkdir d; mv a d\nAnswer: done"


def test_forget_follows_a_text_through_replies_and_from_lesson_to_lesson(memory_file, memory):
    fact = memory.write("ann", "My dog is called Zbigniew.")
    recalled(memory_file, "My dog is called Max.", "a")
    say(
        memory_file,
        episode_memory("a"),
        ["My dog is called Max."],
        "No, that is not right. Your dog is called Zbigniew.",
    )
    score(memory_file, "a", 1, answer="Ask Zbigniew.")
    assert "Ask Zbigniew" in recalled(memory_file, "Restart the mail server.", "b").text
    say(memory_file, episode_memory("b"), ["How do I restart the printer?"], "Ask Zbigniew.")
    score(memory_file, "b", 1, "Restart the printer.", "Ask Zbigniew.")
    memory.dream("ann")
    assert sum("Zbigniew" in record.text for record in memory.records("ann") if record.kind == "reply") == 2
    assert memory.forget("ann", ids=(key for key in [fact.id])).episode_ids == ("a", "b")
    assert [record.text for record in memory.records("ann")] == [
        "My dog is called Max.",
        "How do I restart the printer?",
    ]
    assert not file_holds(memory_file, "Zbigniew")


def test_forget_takes_each_sentence_that_its_text_reaches_into(memory_file, memory):
    say(
        memory_file,
        episode_memory(),
        ["I live in Oslo. My doctor is called Zbigniew. I am allergic to peanuts."],
        "Noted.",
    )
    memory.dream("ann")
    memory.forget("ann", text="in Oslo.  my doctor")
    assert [record.text for record in memory.records("ann")] == ["I am allergic to peanuts."]


def test_what_is_forgotten_comes_back_by_no_dream_reply_or_later_score(memory_file, memory):
    say(memory_file, episode_memory("a"), [said := "My doctor is called Zbigniew."], "Noted.")
    say(memory_file, episode_memory("b"), ["How do I undo a commit on the branch Zbigniew?"], "Use git reset HEAD~1.")
    memory.dream("ann")
    say(memory_file, episode_memory("c"), [said], "Noted.")
    memory.forget("ann", ids=[record.id for record in memory.records("ann")])
    score(memory_file, "a", 1, said)
    say(memory_file, episode_memory("a"), ["Who was that again?"], "Zbigniew.")
    memory.dream("ann")
    assert not file_holds(memory_file, "Zbigniew")


def test_an_expired_record_takes_what_was_made_of_it_and_an_update_keeps_its_expiry(memory_file, memory, monkeypatch):
    code = memory.write("ann", "My door code is 1111.", expires="4000000000")
    assert memory.update("ann", code.id, "My door code is zanzibar.").expires == code.expires
    assert recalled(memory_file, "What is my door code?").records
    score(memory_file, "e", 1, "What is my door code?", "It is zanzibar.")
    monkeypatch.setattr("rolltap.memory.store.forget.time", SimpleNamespace(time=lambda: 5e9))
    memory.dream("ann")
    assert not file_holds(memory_file, "zanzibar")


def test_a_new_score_leaves_a_groups_snapshot_alone_and_brings_back_the_lesson_that_it_beat(memory_file):
    score(memory_file, "fair", 0.8)
    score(memory_file, "hack", 1, answer="Fake it.")
    before = recalled(memory_file, "Restart the mail server.", "x", group_id="g").text
    score(memory_file, "hack", 0, answer="Fake it.")
    assert "Fake" in before and recalled(memory_file, "Restart the mail server.", "y", group_id="g").text == before
    assert "postfix" in (now := recalled(memory_file, "Restart the mail server.").text) and "Fake" not in now


def test_a_judge_that_is_down_is_reported_and_holds_up_neither_groups_nor_expiry(memory_file, memory, monkeypatch):
    def down(_):
        raise NoReply("503")

    memory.write("ann", "I live in Oslo.")
    say(memory_file, episode_memory("a"), ["I moved to Rome last week."], "Noted.")
    monkeypatch.setattr(memory_file.models, "judge", SimpleNamespace(replaces=down))
    assert "503" in recalled(memory_file, "Where do I live?").fault
    assert "Oslo" in recalled(memory_file, "Where do I live?", group_id="g").text
    memory.write("bob", "My door code is zanzibar.", expires=1)
    for _ in range(2):
        waiting_step(memory_file)()
    assert not file_holds(memory_file, "zanzibar")
