"""Compare a reply with an expected answer."""
