"""Cut a plain sentence down to the part that answers, by its grammar alone.

Each rule keeps one part, whatever the expected answer is. A sentence that hedges or denies is left whole.
"""

import re

_HEDGE = re.compile(
    r"\b(?:or|nor|either|if|unless|otherwise|else|but|however|although|though|while|whereas|also|instead|alternative\w*"
    r"|maybe|perhaps|possibl[ey]|could|might|(?-i:may)|guess|doubt|unlikely|suppos\w+|assum\w+|says?|said|claims?"
    r"|wrong|incorrect|false|mistake|not|cannot|never|neither|except|\w+n['\u2019]t)\b|\?|~~",
    re.IGNORECASE,
)
_DESCRIBING = re.compile(r"\b(?:who|that|which) (?:do|does|did)(?: not|n['\u2019]t)\b")  # "those who don't play"
_VERB = re.compile(r" (?:is equal to|is|are|was|were|will be|would be|equals|comes to|gives|makes):? ")
_VALUE = re.compile(r"(?:about |approximately |exactly )?\**[-\u2212$€£\\]{0,3}\d(?:[,./]?\d)*[^\d.]*\.?\**")
_ASIDE = re.compile(r"(?<=[\w%$*]) \(\D*\d[\d,.]*[^\d()]*(?:[-+*/\u00d7÷]| and | plus |\\times)[^()]*\d[^()]*\)\.?$")
_INFERENCE = re.compile(r".*[,;] (?:and )?(?:so|therefore|thus|hence),? ")
_OPENING = re.compile(
    r"(?:(?:so|therefore|thus|hence),? )?(?:after|in|over|during|for|with|since|because|out of|given) (?:[^,]|,\d)+, "
    r"(?!(?:and|then|after|in|over|during|for|with)\b)(?=[a-z])",
    re.IGNORECASE,
)
_PERIOD = re.compile(
    r" (?:in|over|during|after|for) (?:the |those |these |all )?\d+ (?:minute|hour|day|week|month|year)s?\.?$"
)
_CLAUSE = re.compile(r"=| \(|\d\W*[.,;] |\b(?:because|since|as|once|when|[Ii]t's)\b")
_OTHER_SENTENCE = re.compile(r"(?<=\w{3})\**[.!] (?!It |This )")
_LABEL = re.compile(r"\**[A-Z][a-z]+(?: [A-Za-z]{2,}){0,2}\**:\** ")
_YES_OR_NO = re.compile(r"\**(yes|no|true|false)\**(?:[,.!;:]| ?[-\u2013\u2014])\** (.*)", re.IGNORECASE)
_TAKEN_BACK = re.compile(r"\b(?:yes|no|true|false)\**(?:[,.!]|$)|\bI (?:can|do)(?:not|'t|n't| not)\b", re.IGNORECASE)


def conclusion(sentence: str) -> str:
    """Leave out the numbers that only lead up to a sentence's result, or give its setting."""
    if _HEDGE.search(_DESCRIBING.sub("", sentence)):
        return sentence
    for narrow in _without_aside, _after_inference, _after_opening, _without_period, _after_verb:
        part = narrow(sentence)
        if re.search(r"\d", part):
            sentence = part
    return sentence


def _without_aside(sentence: str) -> str:
    """As in "She sold 72 (48 in April and 24 in May)". Without words, the brackets may be a factor."""
    aside = _ASIDE.search(sentence)
    if aside and re.search(r"(?<![\\A-Za-z])[A-Za-z]{2,}\b\D*\(|\(.* [a-z]{2,}\b", sentence):
        return sentence[: aside.start()]
    return sentence


def _after_inference(sentence: str) -> str:
    """As in "She sold 48 and 24, so she sold 72 in all"."""
    lead = _INFERENCE.match(sentence)
    return sentence[lead.end() :] if lead and not re.match(r"\W*\d\S* is ", sentence[lead.end() :]) else sentence


def _after_opening(sentence: str) -> str:
    """As in "After 3 days, she has 72"."""
    lead = _OPENING.match(sentence)
    return sentence[lead.end() :] if lead and "=" not in sentence else sentence


def _without_period(sentence: str) -> str:
    """As in "She sold 72 clips in 2 months"."""
    return _PERIOD.sub("", sentence)


def _after_verb(sentence: str) -> str:
    """As in "Half of 144 is 72". The subject must be one phrase, and not a list or another statement."""
    subject, *rest = _VERB.split(sentence)
    if len(rest) != 1 or not _VALUE.fullmatch(rest[0]) or _CLAUSE.search(subject):
        return sentence
    is_worked_out = re.search(r"\d", subject) or _DESCRIBING.search(subject)  # unlike "Half of the total is 72"
    return f"It is {rest[0]}" if is_worked_out else sentence


def stated_text(sentence: str) -> str | None:
    """Return the words that answer in "The capital is Paris", "Sentiment: positive" or "Yes, it is"."""
    verdict = _YES_OR_NO.fullmatch(sentence)
    if verdict:
        return None if _TAKEN_BACK.search(verdict[2]) else verdict[1]
    label = _LABEL.match(sentence)
    subject, *rest = [label[0], sentence[label.end() :]] if label else _VERB.split(sentence, maxsplit=1)
    if not rest or _HEDGE.search(subject) or _OTHER_SENTENCE.search(sentence):
        return None
    if re.fullmatch(r"(?:correct|right|the (?:correct |right )?(?:answer|choice|option))\.?", rest[0]):
        return subject
    return rest[0] if label or re.fullmatch(r"It|The [^.,;]*", subject) else None
