"""The English around an answer: numbers in words, units, and words that deny or blur what they stand beside."""

import re

SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "half third fourth fifth sixth seventh eighth ninth tenth"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_DENOMINATORS = {word: value for value, word in enumerate(_PARTS.split(), 2)} | {"quarter": 4}

_BELOW_100 = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_BELOW_TWENTY.split()[1:10])}))?|{'|'.join(_VALUES)})\b"
)
_SCALE = rf"(?:{'|'.join(SCALES)})\b"
_IN_WORDS = re.compile(
    rf"\b(?P<count>{_BELOW_100}(?:(?: {_SCALE})+(?: (?:and )?{_BELOW_100})?)*)"
    rf"(?:[- ](?P<part>{'|'.join(_DENOMINATORS)})s?\b)?",
    re.IGNORECASE | re.ASCII,
)

_UNITS = {
    "$": "dollars?|usd",
    "€": "euros?|eur",
    "mm": "millimet(?:er|re)s?",
    "cm": "centimet(?:er|re)s?",
    "m": "met(?:er|re)s?",
    "km": "kilomet(?:er|re)s?",
    "inch": "inches",
    "ft": "foot|feet",
    "yd": "yards?",
    "mi": "miles?",
    "mg": "milligrams?",
    "g": "grams?",
    "kg": "kilograms?",
    "lb": "lbs|pounds?",
    "oz": "ounces?",
    "ml": "millilit(?:er|re)s?",
    "l": "lit(?:er|re)s?",
    "ms": "milliseconds?",
    "s": "seconds?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "year": "years",
    "cent": "cents",
    "km/h": "kph",
    "mph": "mi/h",
    "hz": "hertz",
}

BEFORE_DOUBT = (
    r"not|cannot|\w+n't|never|neither|nor|except|anything but|instead of|no(?= \d)"
    r"|than|almost|nearly|at least|at most|up to|(?<!left )over|under|above"
    r"|below|between|exceeds?|half|twice|double|triple|(?:square|cube|root|factorial|reciprocal|opposite|multiple) of"
)
"""Before a number, these deny it, or make it a bound or an operand."""
AFTER_DOUBT = (
    r"(?:is|was|be) (?:wrong|incorrect|false|too (?:high|low|big|large|small|many|few|much))"
    r"|(?:not|cannot|\w+n't) (?:be )?(?:it|right|correct|(?:the|my) (?:\w+ )?answer)"
    r"|or (?:more|less|fewer|so|above|below|higher|lower|greater|over|under|not)"
    rf"|(?<=[\d}}] )(?:squared|cubed|factorial|bn|mn|halves|(?:{'|'.join(_PARTS.split()[1:])})s)"
    rf"|(?<=[\d}}] )(?:{'|'.join(SCALES)})(?:th)?s?|(?<=\d )(?:plus|minus|times|over|divided by) (?:an?|{_BELOW_100})"
    r"|and an? (?:half|third|quarter)"
)
"""And these do so after it."""


def numbers_in_digits(sentence: str) -> str:
    """Write the numbers that a sentence spells out as digits, where they can be its answer.

    Beside digits, a word is an answer only as an alternative: "the two girls sold 72" answers 72.
    """
    has_digits = re.search(r"\d", sentence)

    def in_digits(found: re.Match[str]) -> str:
        before, after = sentence[: found.start()].lower(), sentence[found.end() :].lower()
        is_alternative = before.endswith(" or ") or after.startswith(" or ")
        if has_digits and not is_alternative:
            return found[0]
        is_pronoun = re.search(r"\b(?:an?|the|this|that|which|no|each|any|every) (?:(?!is )\w+ )?$", before)
        if found[0].lower() == "one" and (is_pronoun or (not before and after.strip(". "))) and not is_alternative:
            return found[0]
        count = _count(found["count"])
        return f"{count}/{_DENOMINATORS[found['part'].lower()]}" if found["part"] else str(count)

    return _IN_WORDS.sub(in_digits, sentence)


def _count(words: str) -> int:
    total = group = 0
    for word in re.split("[- ]", words.lower()):
        if word not in SCALES:
            group += _VALUES.get(word, 0)
        elif SCALES[word] < 1000:
            group *= SCALES[word]
        else:
            total, group = total + group * SCALES[word], 0
    return total + group


def known_unit(word: str) -> str | None:
    """Return the symbol of a common unit, by any of its spellings."""
    word = word.lower()
    return next((symbol for symbol, names in _UNITS.items() if word == symbol or re.fullmatch(names, word)), None)
