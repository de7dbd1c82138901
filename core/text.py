"""Shorten text."""


def cut_middle(text: str, keep: int, marker: str = "\n[...]\n") -> str:
    """Keep `keep` characters, half from each end, with the marker between. `{count}` in it is how many are left out."""
    if len(text) <= keep:
        return text
    head, tail = text[: keep - keep // 2], text[len(text) - keep // 2 :]
    return head + marker.format(count=len(text) - keep) + tail
