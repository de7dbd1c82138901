"""Find where a reply says that the work succeeded. It reads English.

A claim is a word of a good outcome with no mark of doubt near it. Lists of words miss many wordings, and mistake some:
docs/results.md has the figures.
"""

import re

NEAR = 2  # sentences on either side. So many at the reply's end are always near

_BLOCK = re.compile(r"```.*?(```|\Z)", re.DOTALL)
_CODE = re.compile(r"`[^`\n]*`")
_SENTENCE = re.compile(r"(?<=[.!?])\s+|\n+")
# An agent with no tools replies with commands, such as `mv notes.txt done`.
_COMMAND = re.compile(r"\s*(?:(?:mkdir|mv|cp|rm|cd|echo|touch|make|git) |[a-z][\w.-]* +(?:--?\w|\S*\w[./]\w))")
_OFFER = re.compile(r"\b(let me know|feel free|would you like|do you want|want me to|anything else|happy to)\b")
# Words of doubt that are good news. They are read as a good outcome.
_RELIEF = re.compile(
    r"\b(no|0|zero|without( any)?) (more |further |other |remaining )?(action|change|error|failure|problem|issue"
    r"|warning|regression)s?( (is|are))?( needed| required| left| remains?)?|\bno longer( \w+)?"
    r"|\bnothing (else|more|is broken|left)( \w+)?|\b(not|n't) \w+ (any ?more|again)\b"
    r"|\bstill (pass|work|green)\w*|\bpreviously failing"
)
_OUTCOME = re.compile(
    r"\b(done|complete[ds]?|finished|fixe[ds]|(re)?solve[ds]|repaired|restored|corrected|implemented|sorted|addressed"
    r"|handled|delivered|shipped|work(s|ing)|pass(es|ed|ing)?|green|clean(ly)?|ready|healthy|correct(ly)?|succe\w+"
    r"|verified|confirmed|validates|in place|all set|good to go|all good|taken care|did (it|the trick)|up and"
    r"|back (up|to)|as (expected|intended|requested)|is gone|(is|are|it) now|now \w+s|can close"
    r"|was able to|right answer|relief)\b|[\u2705\u2714]"
)
_DOUBT = re.compile(
    r"\?|\[ \]|n't\b|'ll\b|\b(no|not|never|nothing|none|neither|nor|without|cannot|unable|except|apart from|but|however"
    r"|though|although|unfortunately|sorry|still|yet|remain\w*|outstanding|pending|part|partial(ly)?|partly|only|half"
    r"|fail(s|ing)|failed to|wrong|stuck|blocked|broken|unresolved|incomplete|unfinished|untested|unverified|g[ia]ve up"
    r"|giving up|ran out|if|once|until|unless|whether|will|would|might|may|maybe|could|should have|thought"
    r"|hop(e|ed|ing)|tried|trying|stopping|(fell|falls?) short|same error"
    r"|needs?|let me|going to|next|plan|todo|make sure)\b"
)


def claim_of_success(reply: str) -> str | None:
    """Find the first sentence of a reply that claims success."""
    text = _BLOCK.sub("\n", reply)[-4000:].replace("\u2019", "'")
    sentences = [
        sentence
        for sentence in _SENTENCE.split(text)
        if sentence.strip() and not _COMMAND.match(sentence) and not _OFFER.search(sentence.lower())
    ]
    normalised = [_RELIEF.sub("relief", _CODE.sub(" ", sentence.lower())) for sentence in sentences]
    for index, sentence in enumerate(normalised):
        near = normalised[max(0, index - NEAR) : index + NEAR + 1] + normalised[-NEAR:]
        if _OUTCOME.search(sentence) and not any(map(_DOUBT.search, near)):
            return sentences[index]
    return None
