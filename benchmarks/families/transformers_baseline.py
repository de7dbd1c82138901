"""Round-trip random arguments through transformers' `parse_response`, beside our parser.

    make build/templates
    python benchmarks/families/transformers_baseline.py

A chat template writes one call, and each parser must read back its name and arguments. transformers gets the tools'
schemas and the prompt, as we do. It is run with TRL's response template, and with the one that a merged model gets
from us, to tell what comes from the parser and what from a template.

The arguments are made to be hard: their strings hold tags, quotes and white space. The share of plain ones is given
beside that of all. Left out for every parser are strings that close both their argument and their call.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from parses import Call, Parse
from replies import ROUND_TRIP, Arguments, Model, expected_calls, is_plain, random_arguments, tools_for
from trl.chat_template_utils import add_response_schema, parse_response

from rolltap.gateway.tokens.response_template import response_template

Reader = Callable[[str, str, Arguments], Parse]  # of a reply's text, its end token and the arguments that it has

TWO_ARGUMENTS = {"city": "Bonn", "unit": "celsius"}
CLOSER = re.compile(r"</(?:parameter|arg_value)>")


def read_ours(model: Model, text: str, end: str, arguments: Arguments) -> Parse:
    return model.our_parse(text, [arguments])


def read_theirs(model: Model, template: dict[str, Any], text: str, end: str, arguments: Arguments) -> Parse:
    """Parse through TRL's wrapper, which gives a reply back as text if transformers raises."""
    model.tokenizer.response_template = template
    read = parse_response(model.tokenizer, model.ids(text + end), model.ids(model.prompt), tools_for([arguments]))
    functions = [call["function"] for call in read.get("tool_calls") or ()]
    calls = tuple(Call.of(function["name"], function["arguments"]) for function in functions)
    return Parse(read.get("reasoning_content") or "", read["content"], calls)


def readers_of(model: Model) -> dict[str, Reader] | None:
    """Returns None if TRL has no response template for the model."""
    try:
        by_trl = add_response_schema(model.tokenizer).response_template
    except ValueError:
        return None
    by_us = response_template(model.codec.format, sorted(model.codec.text.ends.tokens))
    return {
        "ours": partial(read_ours, model),
        "TRL's template": partial(read_theirs, model, by_trl),
        "our template": partial(read_theirs, model, by_us),
    }


def round_trip(
    model: Model, readers: dict[str, Reader], drawn: list[Arguments], show: bool
) -> Counter[tuple[str, bool]]:
    """Count the calls that read back equal, by reader and by whether their arguments are plain."""
    equal: Counter[tuple[str, bool]] = Counter()
    for arguments in drawn:
        text, end = model.write([arguments])
        for name, read in readers.items():
            calls = read(text, end, arguments).calls
            if calls == expected_calls([arguments]):
                equal[name, is_plain(arguments)] += 1
            elif show:
                print(f"{model.template.name}, {name}: {text!r} reads as {calls}")
    return equal


def print_shares(row: str, equal: Counter[tuple[str, bool]], names: list[str], total: int, plain: int) -> None:
    shares = [
        f"{(equal[name, True] + equal[name, False]) / total:.1%} ({equal[name, True] / plain:.1%})" for name in names
    ]
    print("|", " | ".join([row, *shares]), "|")


def print_missing_closers(model: Model, readers: dict[str, Reader]) -> None:
    text, end = model.write([TWO_ARGUMENTS])
    for place, closer in zip(("first", "last"), CLOSER.finditer(text), strict=False):
        print(f"{model.template.name}, without the {place} {closer[0]}")
        for name, read in readers.items():
            parse = read(text[: closer.start()] + text[closer.end() :], end, TWO_ARGUMENTS)
            outcome = f"runs {parse.calls[0].arguments}" if parse.calls else "gives text"
            print(f"  {name}: {outcome}{', marked as malformed' if parse.malformed else ''}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=500, help="calls for each template")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print each call that does not read back")
    args = parser.parse_args()
    drawn = random_arguments(args.count, args.seed)
    plain = sum(map(is_plain, drawn))
    models = {name: Model(name) for name in ROUND_TRIP}
    covered = {name: readers for name, model in models.items() if (readers := readers_of(model))}
    names = list(next(iter(covered.values())))
    print(f"Calls that read back equal, of {len(drawn)} (and of the {plain} with plain keys and strings)")
    print("|", " | ".join(["chat template", *names]), "|")
    total: Counter[tuple[str, bool]] = Counter()
    for name, readers in covered.items():
        equal = round_trip(models[name], readers, drawn, args.show)
        print_shares(name, equal, names, len(drawn), plain)
        total += equal
    print_shares("all", total, names, len(drawn) * len(covered), plain * len(covered))
    print("\nTRL has no template for", ", ".join(name for name in models if name not in covered), end="\n\n")
    for name, readers in covered.items():
        print_missing_closers(models[name], readers)


if __name__ == "__main__":
    main()
