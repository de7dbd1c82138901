"""The episodes that a gateway holds, and where each new call belongs."""
