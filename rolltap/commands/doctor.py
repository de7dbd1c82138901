"""`rolltap doctor`."""

from rolltap.core.terminal import grid, say


def doctor() -> None:
    """Say what this machine can run, and how to get the rest."""
    from rolltap.orchestrator.doctor import parts

    say(
        "\n".join(
            grid(["part", "ready", ""], ([part.name, "yes" if part.works else "no", part.note] for part in parts()))
        )
    )
