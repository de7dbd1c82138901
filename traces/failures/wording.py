"""Find what many messages have in common: a template that differs only in its values, or else a phrase.

Pure functions. Templates work in any language, but the words that say nothing are English.
"""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

GAP = "…"  # where the messages differ
TEMPLATE_SHARE = 0.03  # a rarer template may be one of many that differ in a plain word, so phrases come first
BOILERPLATE_SHARE = 0.8  # a phrase that is in more of the messages tells none apart, so it is tried last
PHRASE_WORDS = 6
PHRASE_MESSAGES = 3  # two share a word by chance
SAMPLE = 1000  # templates in which phrases are sought

_SLOT = "\0"
_QUOTED = r"""(?<!\w)b?'.*?'(?!\w)|(?<!\w)".*?"(?!\w)|`.*?`|\u2018.*?\u2019|\u201c.*?\u201d|\[[^\]]*\]"""
_PATH = r"(?<![\w/\\.~-])[\w.~:-]*[/\\][\w./\\~-]*[\w/]|(?<![\w.-])[\w-]+(?:\.\w+)*\.[a-z]\w{0,4}\b"
_CODE = r"(?i:status|code|error|errno|http|exit|signal)\W{1,2}\d{1,3}\b"  # such a number is the message
_NUMBER = r"(?<![\w.])-?(?a:[a-zA-Z_]*\d\w*(?:[.,:-]\w*\d\w*)*)|\d+"
_IDENTIFIER = r"\b[a-zA-Z]+_\w+"
_LABEL = r"^[\w-]+:"  # a tool's name, or an exception's


def _values(*kinds: str) -> re.Pattern[str]:
    return re.compile(rf"{_LABEL}|{_CODE}|(?P<value>{'|'.join(kinds)})")


# What counts as a value, with the words that must be left. A message that is all values is its own wording.
_MASKS = (
    (_values(_QUOTED, _PATH, _NUMBER, _IDENTIFIER), 3),
    (_values(_QUOTED, _PATH, _NUMBER), 1),
    (_values(_NUMBER), 0),
)
_SAYS_NOTHING = """
    a about after all also although an and any are as at be because been before but by can could did do does for from
    had has have he however if in instead into is it its no not of on one only or out overall rather s she should so
    some t than that the their then there they this to up very was were what when which while will with would
    actual agent answer answered answers assistant bad check checks correct equal error expected fail failed fails
    failure false final given got grade incorrect match matches mismatch model ok output pass passed reply response
    result reward right said score task test tests true user wanted wrong"""
_EMPTY_WORDS = frozenset([_SLOT, *_SAYS_NOTHING.split()])


class Template(NamedTuple):
    text: str  # with a slot for each value
    values: tuple[str, ...]


class Cluster(NamedTuple):
    wording: str
    messages: list[str]
    is_vague: bool  # it says no more than "wrong answer", or is a single word


def template(message: str) -> Template:
    """Take the values out of a message: quotations, paths, numbers and identifiers."""
    message = message.replace(_SLOT, " ")
    for pattern, least_words in _MASKS:
        found = _masked(message, pattern)
        if len(re.findall(r"[^\W\d]+", found.text)) >= least_words:
            break
    return found


def _masked(message: str, pattern: re.Pattern[str]) -> Template:
    values = []

    def slot(match: re.Match[str]) -> str:
        if match["value"] is None:
            return match[0]
        values.append(match[0])
        return _SLOT

    return Template(pattern.sub(slot, message), tuple(values))


def clusters(counts: Mapping[str, int], least: int) -> Iterator[Cluster]:
    """Sort counted messages into disjoint clusters of at least `least`. A message that fits none is left out."""
    templates = {message: template(message) for message in sorted(counts)}
    messages_of: dict[str, list[str]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for message, own in templates.items():
        messages_of[own.text].append(message)
        sizes[own.text] += counts[message]

    def of_template(text: str) -> Cluster:
        messages = messages_of[text]
        wording = _filled([templates[message] for message in messages])
        return Cluster(wording, messages, is_vague=not _content(_words(text)))

    common = max(least, TEMPLATE_SHARE * sizes.total())
    rare = {text: size for text, size in sizes.items() if size < common}
    yield from (of_template(text) for text in sizes if text not in rare)
    for phrase, texts in _by_phrase(dict(rare), max(least, PHRASE_MESSAGES)):
        if len(texts) > 1:
            messages = [message for text in texts for message in messages_of[text]]
            wording = f"{GAP} {phrase.replace(_SLOT, GAP)} {GAP}"
            yield Cluster(wording, messages, is_vague=_content(phrase.split(" ")) < 2)
            for text in texts:
                del rare[text]
    yield from (of_template(text) for text, size in rare.items() if size >= least)


def by_value(counts: Mapping[str, int], least: int) -> list[Cluster]:
    """Split messages of one template by the value that recurs most. Words are preferred to numbers."""
    templates = {message: template(message) for message in sorted(counts)}
    texts = {own.text for own in templates.values()}
    if len(texts) != 1:
        return []
    splits = []
    for slot, values in enumerate(zip(*(own.values for own in templates.values()), strict=True)):
        sizes: Counter[str] = Counter()
        for message, value in zip(templates, values, strict=True):
            sizes[value] += counts[message]
        recurring = [value for value, size in sizes.items() if size >= least]
        covered = sum(sizes[value] for value in recurring)
        if len(sizes) > 1 and 2 * covered > sum(counts.values()):
            is_word = not any(character.isdigit() for character in "".join(recurring))
            splits.append((is_word, covered, -slot, recurring))
    if not splits:
        return []
    is_word, _, minus_slot, recurring = max(splits)
    is_vague = not is_word and not _content(_words(texts.pop()))
    found = []
    for value in recurring:
        messages = [message for message, own in templates.items() if own.values[-minus_slot] == value]
        wording = _filled([templates[message] for message in messages])
        found.append(Cluster(wording, messages, is_vague))
    return found


def _filled(templates: Collection[Template]) -> str:
    """Write out one template, with each value that all its messages share."""
    first, *pieces = next(iter(templates)).text.split(_SLOT)
    slots = zip(*(own.values for own in templates), strict=True)
    shown = (values[0] if len(set(values)) == 1 else GAP for values in slots)
    return first + "".join(value + piece for value, piece in zip(shown, pieces, strict=True))


def _by_phrase(sizes: dict[str, int], least: int) -> Iterator[tuple[str, list[str]]]:
    """Take the best phrase with the templates that hold it, then the best of what is left, and so on."""
    padded = {text: f" {' '.join(_words(text))} " for text in sizes}
    sample = sorted(sizes, key=lambda text: (-sizes[text], zlib.crc32(text.encode())))[:SAMPLE]
    phrases_of = {text: _phrases(_words(text)) for text in sample}
    counts: Counter[str] = Counter()
    for text in sample:
        counts.update(dict.fromkeys(phrases_of[text], sizes[text]))
    sampled = sum(sizes[text] for text in sample)
    least_in_sample = max(PHRASE_MESSAGES, least * sampled // max(1, sum(sizes.values())))
    boilerplate = {phrase for phrase, count in counts.items() if count > BOILERPLATE_SHARE * sampled}

    def merit(phrase: str) -> tuple[bool, float, int, str]:
        words = phrase.split(" ")
        return phrase not in boilerplate, counts[phrase] * _content(words) ** 0.5, len(words), phrase

    candidates = list(counts)
    while candidates := [phrase for phrase in candidates if counts[phrase] >= least_in_sample]:
        best = max(candidates, key=merit)
        candidates.remove(best)
        texts = [text for text, words in padded.items() if f" {best} " in words]
        if sum(sizes[text] for text in texts) < least:
            continue
        yield best, texts
        for text in texts:
            del padded[text]
            counts.subtract(dict.fromkeys(phrases_of.get(text, ()), sizes[text]))


def _words(text: str) -> list[str]:
    """Split a template into words. Values that follow each other count as one."""
    joined = re.sub(rf"{_SLOT}\W*{_SLOT}", _SLOT, text.lower())
    return re.findall(rf"\w+(?:'\w+)?|{_SLOT}", joined)


def _content(words: list[str]) -> int:
    """Count the words that say something."""
    return sum(word not in _EMPTY_WORDS for word in words)


def _phrases(words: list[str]) -> set[str]:
    phrases = set()
    for start in range(len(words)):
        for end in range(start + 1, min(start + PHRASE_WORDS, len(words)) + 1):
            run = words[start:end]
            if _SLOT not in (run[0], run[-1]) and _content(run):
                phrases.add(" ".join(run))
    return phrases
