"""The base of every message, and its wire form."""

from functools import cache
from typing import Any

import msgspec


class Message(msgspec.Struct, tag=True, frozen=True):
    """Plain data. Decoding one never runs code, unlike unpickling."""


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: Any) -> Any:
    return _decoder(kind).decode(data)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)
