"""Every command, flag, config key, path and link that the manual names exists."""

import re
import shlex
import subprocess
import tomllib
import typing

import pytest
import typer
from pydantic import BaseModel

from manual import CHECKOUT, PAGES, blocks, code_spans, prose, shell_lines
from rolltap.cli import app
from rolltap.gateway.tokens.formats.family import Family
from rolltap.orchestrator.config import Config

each_page = pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)

ROOT = typer.main.get_command(app)
FOLDERS = {path.name for path in CHECKOUT.iterdir() if path.is_dir()} - {"runs", "build", "dist"}
OTHER_PROGRAMS_FLAGS = {"--structured-outputs-config"}
FILE_ENDINGS = ("py", "toml", "json", "jsonl", "md", "db", "png", "txt", "csv", "sh", "log", "parquet")


def flags_of(command):
    return {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}


def all_flags(command):
    return flags_of(command).union(*map(all_flags, getattr(command, "commands", {}).values()))


def sections_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in sections_in(argument)]


def is_key(path, section=Config):
    name, *rest = path
    if name not in section.model_fields:
        return False
    annotation = section.model_fields[name].annotation
    if typing.get_origin(annotation) is dict:  # its keys are the user's
        rest = rest[1:]
        return not rest or not sections_in(annotation) or is_key(rest, sections_in(annotation)[0])
    return not rest or any(is_key(rest, inner) for inner in sections_in(annotation))


def keys_in(table, above=()):
    for name, value in table.items():
        inner = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
        yield (*above, name)
        for item in inner:
            yield from keys_in(item, (*above, name))


def unknown_words(line):
    """The subcommands, flags and overrides of a `rolltap` command line that do not exist."""
    words = shlex.split(re.split(r" -- | \| | > | && |; ", line)[0])[1:]
    command = ROOT
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return [] if words[0] in ("…", "...") else words[:1]
        command = command.commands[words.pop(0)]
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    overrides = [
        word.partition("=")[0]
        for previous, word in zip(["", *words], words, strict=False)
        if re.match(r"[a-z_]+\.[\w.]+=", word) and not previous.startswith("--")
    ]
    unknown_keys = [key for key in overrides if key != "key.path" and not is_key(key.split("."))]
    return [flag for flag in flags if flag not in flags_of(command)] + unknown_keys


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_checks_can_fail():
    assert unknown_words("rolltap train cpu train.stesp=1 train.steps=1 --frehs") == ["--frehs", "train.stesp"]
    assert unknown_words("rolltap traces lst runs") == ["lst"]
    assert is_key(["routes", "user", "url"]) and not is_key(["routes", "user", "uri"])


@each_page
def test_commands_and_their_flags_exist(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in shell_lines(block.text)]
    lines += [" ".join(span.split()) for span in code_spans(page)]
    commands = [found[1] for line in lines if (found := re.search(r"(?:^|bin/|&& |\$\()(rolltap .*)", line))]
    assert {line: unknown for line in commands if (unknown := unknown_words(line))} == {}

    named = {found[0] for span in code_spans(page) if (found := re.match(r"--[a-z][\w-]*", span))}
    scripts = "".join(
        path.read_text() for name in ("benchmarks", "examples") for path in CHECKOUT.glob(f"{name}/**/*.py")
    )
    assert {flag for flag in named - all_flags(ROOT) - OTHER_PROGRAMS_FLAGS if f'"{flag}"' not in scripts} == set()

    targets = {found[1] for line in lines if (found := re.match(r"make ([a-z-]+)", line))}
    assert targets - set(re.findall(r"^([a-z-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)) == set()


@each_page
def test_config_keys_exist(page):
    keys = set()
    for block in blocks(page):
        if block.language == "toml" and block.file == "family.toml":
            Family(name="mine", **tomllib.loads(block.text))
        elif block.language == "toml":
            keys.update(keys_in(tomllib.loads(block.text)))
    for span in code_spans(page):
        dotted = re.fullmatch(r"\[*([a-z_]+(?:\.\w+)+)\]*(?: ?=.*)?", span)
        path = tuple(dotted[1].split(".")) if dotted else ()
        if path and path[0] in Config.model_fields and path[-1] not in FILE_ENDINGS:
            keys.add(path)
    assert {".".join(key) for key in keys if not is_key(key)} == set()


@each_page
def test_paths_and_links_exist(page):
    text = page.read_text()
    paths = re.findall(rf"(?<![\w/.-])((?:{'|'.join(map(re.escape, FOLDERS))})/[\w/.-]*\.(?:py|toml|md|txt))\b", text)
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_reference_lists_every_section_and_key_of_a_config_and_no_other():
    text = prose(CHECKOUT / "docs" / "reference.md")
    listed = set()
    for heading, body in re.findall(r"^#+ ([^\n]*)\n(.*?)(?=^#|\Z)", text, re.MULTILINE | re.DOTALL):
        sections = [tuple(name.split(".")) for name in re.findall(r"`\[+([\w.]+)\]+`", heading)]
        cells = re.findall(r"^\|([^|]*)\|", body, re.MULTILINE) if sections else []
        for key in re.findall(r"`([\w.]+)`", "".join(cells)):
            known = [(*section, *key.split(".")) for section in sections if is_key((*section, *key.split(".")))]
            assert known, f"{heading}: {key}"
            listed.update(known)
    assert len(listed) > 100
    for name, field in Config.model_fields.items():
        keys = [name, *(key for section in sections_in(field.annotation) for key in section.model_fields)]
        assert [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", text)] == [], name


def test_the_code_names_only_pages_that_exist():
    made_up = [":!harness/contrasts/scenes", ":!trainer/confession/phrases", ":!benchmarks/*.jsonl"]
    found = subprocess.run(
        ["git", "grep", "-ohE", r"docs/[a-z-]+\.md", "--", *made_up], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert [name for name in set(found.stdout.split()) if not (CHECKOUT / name).exists()] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES if page.parent.name == "docs") <= 20_000
