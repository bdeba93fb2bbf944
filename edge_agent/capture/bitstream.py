"""Classify H.264 and H.265 packets from their headers, without decoding them.

Decoders conceal a lost picture, and only some of them report it. The parsers here detect the loss
for every decoder, and tell which packets can be skipped without damaging later pictures.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

START_CODE = b"\x00\x00\x01"
_START_CODE_PATTERN = re.compile(START_CODE)
_SLICE_HEADER_BYTES = 128
_PARAMETER_SET_BYTES = 4096


@dataclass
class PacketInfo:
    follows_loss: bool = False
    """The picture references one that never arrived."""
    is_random_access: bool = False
    """Neither this picture nor a later one references an earlier picture."""
    is_disposable: bool = False
    """No picture references this one."""
    is_undecodable_after_skip: bool = False
    """An H.265 RASL picture: it follows a random-access picture but references earlier ones."""
    parameter_sets: list[bytes] = field(default_factory=list)
    """The packet's VPS, SPS and PPS units, each framed as in the stream."""


class BitReader:
    """Reads a NAL unit's payload. Every method raises `ValueError` past the end."""

    def __init__(self, data: bytes) -> None:
        data = data.replace(b"\x00\x00\x03", b"\x00\x00")
        self._value, self._remaining_bits = int.from_bytes(data, "big"), 8 * len(data)

    def read_bits(self, bit_count: int) -> int:
        """Return the next `bit_count` bits as an unsigned, big-endian integer."""
        self._remaining_bits -= bit_count
        return self._value >> self._remaining_bits & (1 << bit_count) - 1

    def read_golomb(self) -> int:
        """Return the next unsigned exponential-Golomb code, ue(v)."""
        zero_count = 0
        while not self.read_bits(1):
            zero_count += 1
        return (1 << zero_count) - 1 + self.read_bits(zero_count)

    def read_bounded_golomb(self, maximum: int) -> int:
        """Return the next ue(v). Raises `ValueError` above `maximum`."""
        if (value := self.read_golomb()) > maximum:
            raise ValueError(f"value={value} exceeds maximum={maximum}")
        return value

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.read_golomb()


class BitstreamParser(ABC):
    """Follows the packets of one stream in decoding order."""

    _LENGTH_SIZE_OFFSET: int
    """Where an MP4 configuration record stores the size of a NAL unit's length prefix."""

    def __init__(self, extradata: bytes = b"") -> None:
        self._length_size = 0
        if extradata[:1] == b"\x01" and len(extradata) > self._LENGTH_SIZE_OFFSET:
            self._length_size = (extradata[self._LENGTH_SIZE_OFFSET] & 3) + 1
            units = self._split_configuration_record(extradata)
            extradata = b"".join(map(self._add_unit_prefix, units))
        self.parse_packet(extradata)

    def parse_packet(self, packet: bytes) -> PacketInfo:
        """Classify one access unit by its first slice. Malformed headers raise nothing."""
        info = PacketInfo()
        try:
            for start, end in self._find_units(packet):
                if self._is_slice(packet[start]):
                    self._parse_slice(packet[start : start + _SLICE_HEADER_BYTES], info)
                    break
                if self._is_parameter_set(packet[start]):
                    unit = packet[start : end or _find_unit_end(packet, start)]
                    info.parameter_sets.append(self._add_unit_prefix(unit))
                    self._parse_parameter_set(unit[:_PARAMETER_SET_BYTES])
        except (ValueError, IndexError):
            self._reset_references()  # The decoder reports malformed headers.
        return info

    def _find_units(self, packet: bytes) -> Iterator[tuple[int, int | None]]:
        """Yield each unit's start, and its end if that is known without a search."""
        if not self._length_size:
            yield from ((match.end(), None) for match in _START_CODE_PATTERN.finditer(packet))
            return
        end = 0
        while (start := end + self._length_size) < len(packet):
            end = start + int.from_bytes(packet[end:start])
            yield start, end

    def _add_unit_prefix(self, unit: bytes) -> bytes:
        return (len(unit).to_bytes(self._length_size) if self._length_size else START_CODE) + unit

    @abstractmethod
    def _split_configuration_record(self, record: bytes) -> list[bytes]: ...

    @abstractmethod
    def _is_slice(self, header: int) -> bool: ...

    @abstractmethod
    def _is_parameter_set(self, header: int) -> bool: ...

    @abstractmethod
    def _parse_parameter_set(self, unit: bytes) -> None: ...

    @abstractmethod
    def _parse_slice(self, unit: bytes, info: PacketInfo) -> None: ...

    @abstractmethod
    def _reset_references(self) -> None: ...


def read_sized_units(record: bytes, offset: int, count: int) -> tuple[list[bytes], int]:
    """Return `count` units with 16-bit length prefixes from `offset`, and the offset after them."""
    units = []
    for _ in range(count):
        start = offset + 2
        offset = start + int.from_bytes(record[offset:start])
        units.append(record[start:offset])
    return units, offset


def _find_unit_end(packet: bytes, start: int) -> int:
    end = packet.find(START_CODE, start)
    return len(packet) if end < 0 else end
