"""Parses a manifest but for its lists of pieces, which are nearly all of a large one.

A rank needs a few pieces of each list. It finds those by bisection in the text, and parses no others.
"""

import json
import re
import uuid
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Inside a string a quote has a backslash before it, so this is always a key.
_OPENING = re.compile(rb',"pieces":(?=\[\{"rank":)')
_PIECE = re.compile(rb'\{"rank":\d+,"start":(?P<start>\d+),"stop":(?P<stop>\d+)')
# A piece as fzero writes it, less its digits and commas. A list in any other spelling is parsed as usual.
_FORM = b'{"rank":"start":"stop":"file":"rank-.safetensors""offset":"crc":[]}'


@dataclass(frozen=True)
class PieceList:
    """The pieces in `text[begin:end]`, which leaves out the brackets around them."""

    text: bytes = field(repr=False)
    begin: int
    end: int

    def parse(self, wanted: range | None = None) -> list[Any]:
        """The pieces that overlap `wanted`, or all."""
        begin, end = self.begin, self.end
        if wanted is not None:
            begin = self._first(lambda piece: int(piece["stop"]) > wanted.start)
            end = self._first(lambda piece: int(piece["start"]) >= wanted.stop)
        return json.loads(b"[" + self.text[begin:end].rstrip(b",") + b"]")

    def _first(self, reached: Callable[[re.Match[bytes]], bool]) -> int:
        """Where the first piece that has `reached` begins, or else the end of the list."""

        def beyond(position: int) -> bool:
            piece = _PIECE.search(self.text, position, self.end)
            return piece is None or reached(piece)

        piece = _PIECE.search(self.text, bisect_left(range(self.end), True, self.begin, key=beyond), self.end)
        return piece.start() if piece else self.end


def loads(text: bytes) -> Any:
    """Like `json.loads`, but the "pieces" of a tensor may be a `PieceList`."""
    lists: dict[str, PieceList] = {}
    parts, taken, stem = [], 0, uuid.uuid4().hex
    opening = _OPENING.search(text)
    while opening and (end := text.find(b"}]", opening.end()) + 1):
        form = text[opening.end() + 1 : end].translate(None, b"0123456789,")
        if form == _FORM * (len(form) // len(_FORM)):
            name = f"{stem}{len(lists)}"
            lists[name] = PieceList(text, opening.end() + 1, end)
            parts += [text[taken : opening.end()], f'"{name}"'.encode()]
            taken = end + 1
        opening = _OPENING.search(text, end)
    body = json.loads(b"".join([*parts, text[taken:]]))
    tensors = body.get("tensors") if isinstance(body, dict) else None
    for record in tensors if isinstance(tensors, list) else ():
        if isinstance(record, dict) and isinstance(pieces := record.get("pieces"), str):
            record["pieces"] = lists.pop(pieces, pieces)
    return json.loads(text) if lists else body  # what is left lay elsewhere, as in the caller's `extra`


def parsed(pieces: Any, wanted: range | None = None) -> Any:
    """A tensor's "pieces" as a list, with at least those that overlap `wanted`."""
    return pieces.parse(wanted) if isinstance(pieces, PieceList) else pieces
