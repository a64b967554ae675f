"""Ends a streamed answer before its first stop string."""

from collections.abc import Sequence


class StopStrings:
    """Holds back whatever may yet turn out to be the start of one.

    Attributes:
        found: Whether the answer has come to one.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.held = ""
        self.found = False

    def feed(self, piece: str) -> str:
        """The text that can be sent, now that `piece` has come."""
        text = self.held + piece
        # The one that is complete first, so that the result does not depend on how the text came in pieces.
        matches = [(text.index(stop) + len(stop), text.index(stop)) for stop in self.stops if stop in text]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)[1]]
        begun = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        end = len(text) - max(begun, default=0)
        self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
