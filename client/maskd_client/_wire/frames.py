"""Framing on the local socket: each message is prefixed with its length."""

import struct

from google.protobuf.message import Message

LENGTH = struct.Struct("<I")


def frame(message: Message) -> bytes:
    body = message.SerializeToString()
    return LENGTH.pack(len(body)) + body


def take_frames(buffer: bytearray) -> list[bytes]:
    """Removes the complete messages from the front of the buffer."""
    frames = []
    while len(buffer) >= LENGTH.size:
        end = LENGTH.size + LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            break
        frames.append(bytes(buffer[LENGTH.size : end]))
        del buffer[:end]
    return frames
