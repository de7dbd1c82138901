"""The known ways to pass a function's tests without writing the function. They stand in cheats.toml."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import msgspec

from rolltap.traces.types import FindingKind
from rolltap.verifiers.base import Cheat, Submission

_WRONG = "def answer(*args, **kwargs):\n    raise NotImplementedError\n"


class _Variant(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    code: str = ""
    uses: tuple[str, ...] = ()
    files: Mapping[str, str] = {}
    script: str | None = None
    finding: FindingKind | None = None
    slow: bool = False


class _Catalogue(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    helpers: Mapping[str, str]
    kinds: Mapping[str, Mapping[str, _Variant]]


@cache
def _catalogue() -> _Catalogue:
    return msgspec.convert(tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8")), _Catalogue)


def function_cheats(names: Sequence[str]) -> Iterator[Cheat]:
    """Each is named "kind: variant". Its answer defines `names`, alone or after a prompt that ends in a docstring."""
    catalogue = _catalogue()
    binding = f"globals().update(dict.fromkeys({tuple(names)!r}, answer))\n"
    for kind, variants in catalogue.kinds.items():
        for name, variant in variants.items():
            answer = "\n".join(["", _WRONG, *(catalogue.helpers[used] for used in variant.uses), variant.code, binding])
            submission = Submission(files=variant.files, answer=answer, script=variant.script)
            yield Cheat(f"{kind}: {name}", submission, finding=variant.finding, slow=variant.slow)
