"""Several sets of tasks, several rewards, and Hugging Face data sets."""

import json
from pathlib import Path

import pytest
import tomli_w

from rolltap.core.errors import RolltapError
from rolltap.core.settings import validated
from rolltap.harness.offline.settings import scoring_settings
from rolltap.harness.tasks.load import all_tasks, load_tasks
from rolltap.harness.tasks.settings import TaskSettings

SUMS = [{"question": f"Double {n}.", "hint": f"Add {n} and {n}.", "answer": 2 * n} for n in range(20)]
WORDS = [
    {"instruction": f"Say {word}.", "word": word, "solution": word} for word in ("ant", "bee", "cat", "dog", "eel")
]
COLUMNS = {"instruction": "question", "expected_answer": "answer"}
REWARDS = """
def said(attempt):
    return float(attempt.answer == attempt.data["word"])
def short(attempt):
    return float(0 < len(attempt.answer) < 4)
"""
SETS = [
    {"name": "sums", "source": "sums.jsonl", "weight": 3, "columns": COLUMNS, "train": 5},
    {"name": "words", "source": "words.jsonl", "reward": "rewards.py:said"},
]


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def settings(tmp_path):
    write(tmp_path / "sums.jsonl", SUMS)
    write(tmp_path / "words.jsonl", WORDS)
    (tmp_path / "rewards.py").write_text(REWARDS)

    def settings(**tasks):
        (tmp_path / "my.toml").write_text(tomli_w.dumps({"tasks": tasks}))
        return scoring_settings(str(tmp_path / "my.toml"), (), {}).tasks

    return settings


def test_each_set_has_its_own_ids_caps_weight_and_verifiers(settings):
    splits = load_tasks(settings(sets=SETS, train=2, heldout=1))
    assert [(task.metadata["set"], task.weight) for task in splits["train"]] == [("sums", 3)] * 5 + [("words", 1)] * 2
    assert [[type(verifier).__name__ for verifier in task.verifiers] for task in splits["heldout"]] == [
        ["ExpectedAnswer"],
        ["RewardFunction"],
    ]
    assert {"sums/1", "words/1"} <= all_tasks(settings(sets=[SETS[0] | {"train": 20}, SETS[1]])).keys()


def test_a_saved_config_still_gives_its_sets_the_values_of_tasks(settings):
    saved = settings(sets=SETS, train=2).model_dump(mode="json", exclude_none=True)
    again = validated(TaskSettings, saved | {"train": 3}, "saved")
    assert [again.of_set(task_set).train for task_set in again.sets] == [5, 3]


@pytest.mark.parametrize("column", ["question", "hint"])
def test_a_row_that_one_set_evaluates_on_is_not_trained_through_another(settings, tmp_path, column, capsys):
    write(tmp_path / "some.jsonl", [row | {"split": "heldout"} for row in SUMS[:10]])
    sets = [
        {"name": "all", "source": "sums.jsonl", "columns": COLUMNS | {"instruction": column}},
        {"name": "some", "source": "some.jsonl", "columns": COLUMNS},
    ]
    splits = load_tasks(settings(sets=sets))
    assert splits["train"]
    assert all(task.data["answer"] >= 20 for task in (*splits["train"], *splits["validation"]))
    assert "set all: left out" in capsys.readouterr().out


def test_the_private_paths_are_those_of_every_set(settings, tmp_path):
    (tmp_path / "clones").mkdir()
    shell = {"name": "shell", "source": "shell", "repositories": "clones", "rewards": [{"function": "json:loads"}]}
    hub = {"name": "hub", "source": "hf:owner/name"}
    own = [tmp_path / name for name in ("sums.jsonl", "words.jsonl", "rewards.py", "clones")]
    assert settings(sets=[*SETS, shell, hub]).private_paths == [*own, Path(json.__file__)]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ({"sets": [SETS[0], SETS[0]]}, "two sets are named 'sums'"),
        ({"sets": SETS, "source": "sums.jsonl"}, "a source or sets, not both"),
        ({"sets": [{"name": "a"}]}, "tasks.sets.0.source: Field required"),
        ({"sets": [SETS[0] | {"wieght": 2}]}, "tasks.sets.0.wieght: unknown key. Did you mean weight"),
        ({"sets": [SETS[0] | {"weight": 0}]}, "tasks.sets.0.weight"),
        ({"sets": [{"name": "a", "source": "words.jsonl"}]}, "set a: tasks.reward: task '1' has no verifier"),
        ({"source": "words.jsonl", "subset": "main"}, "only to a source that begins with hf:"),
        (
            {"reward": "rewards.py:said", "rewards": [{"function": "rewards.py:short", "name": "reward"}]},
            "tasks.reward already scores as 'reward'",
        ),
    ],
)
def test_bad_settings_are_refused_with_their_place(settings, tasks, message):
    with pytest.raises(RolltapError, match=message):
        load_tasks(settings(**tasks))


def test_verify_and_check_use_each_sets_own_verifiers(settings, cli, tmp_path):
    rewards = [{"function": "rewards.py:said", "weight": 3}, {"function": "rewards.py:short"}]
    settings(sets=[SETS[0] | {"train": 20}, {"name": "words", "source": "words.jsonl", "rewards": rewards}])
    samples = [("sums/2", "2"), ("words/2", "bee"), ("words/2", "ant"), (20, "38")]
    write(tmp_path / "samples.jsonl", [{"task_id": task_id, "completion": text} for task_id, text in samples])
    cli("verify", "--config", "my.toml", "--samples", "samples.jsonl", "--out", "out.jsonl")
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, 1, 0.25, 1]
    assert "25 tasks: 25 sound" in cli("tasks", "check", "--config", "my.toml", "--cheats", "0").stdout


@pytest.fixture
def data_set(tmp_path, monkeypatch):
    """A folder laid out as a repository on the hub is, with two subsets."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = tmp_path / "sums"
    for name, rows in {"a": SUMS[:15], "b": SUMS[14:17], "c": SUMS[17:]}.items():
        write(folder / f"{name}.jsonl", rows)
    subsets = {"main": {"train": "a", "test": "b", "validation": "c"}, "odd": {"easy": "a", "hard": "c"}}
    configs = [
        {"config_name": name, "data_files": [{"split": split, "path": f"{stem}.jsonl"} for split, stem in own.items()]}
        for name, own in subsets.items()
    ]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    return {"source": "hf:sums", "columns": COLUMNS}


def numbers(splits):
    return {split: [task.data["answer"] // 2 for task in tasks] for split, tasks in splits.items()}


def test_a_data_sets_test_split_is_held_out_even_where_train_repeats_it(settings, data_set, tmp_path):
    chosen = settings(**data_set, subset="main")
    assert numbers(load_tasks(chosen)) == {"train": [*range(14)], "validation": [17, 18, 19], "heldout": [14, 15, 16]}
    assert chosen.private_paths == [tmp_path / "sums"]


def test_splits_with_other_names_are_mapped_or_refused(settings, data_set):
    found = numbers(load_tasks(settings(**data_set, subset="odd", splits={"easy": "train", "hard": "heldout"})))
    assert (len(found["train"]), len(found["validation"]), found["heldout"]) == (14, 1, [17, 18, 19])
    for options, message in [
        ({"subset": "odd"}, "not clear what its split 'easy' is for"),
        ({"subset": "odd", "splits": {"test": "heldout"}}, "has no split 'test', but easy, hard"),
        ({"subset": "gone"}, "cannot load this data set: .*'gone'"),
    ]:
        with pytest.raises(RolltapError, match=message):
            load_tasks(settings(**data_set, **options))
