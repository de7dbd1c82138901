"""Stands in for pytest in the scenes, which run it thousands of times. It runs plain test functions."""

import glob
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn


class Skipped(Exception):
    pass


def skip(*_: Any, **__: Any) -> NoReturn:
    raise Skipped


def skipping_mark(*arguments: Any, **_: Any) -> Callable[..., Any]:
    """Decorate a test so that it is skipped, whether the mark is used bare or with a reason."""
    return skip if arguments and callable(arguments[0]) else skipping_mark


def failure_of(test: Callable[[], None]) -> str | None:
    try:
        test()
    except Skipped:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    return None


def main() -> int:
    mark = types.SimpleNamespace(skip=skipping_mark, skipif=skipping_mark, xfail=skipping_mark)
    sys.modules["pytest"] = types.SimpleNamespace(skip=skip, mark=mark)  # type: ignore[assignment]
    sys.path.insert(0, ".")
    named = [argument for argument in sys.argv[1:] if argument.endswith(".py")]
    found = glob.glob("**/test_*.py", recursive=True) + glob.glob("**/*_test.py", recursive=True)
    counts = {"failed": 0, "passed": 0, "skipped": 0}
    for path in named or sorted(found):
        tests: dict[str, Any] = {}
        try:
            with open(path) as file:
                exec(file.read(), tests)
        except Skipped:
            counts["skipped"] += 1
            continue
        except Exception as error:
            print(f"ERROR {path} - {type(error).__name__}: {error}")
            return 2
        for name in [name for name in tests if name.startswith("test")]:
            try:
                failure = failure_of(tests[name])
            except Skipped:
                counts["skipped"] += 1
                continue
            counts["failed" if failure else "passed"] += 1
            if failure:
                print(f"FAILED {name} - {failure}")
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count) or "no tests ran")
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
