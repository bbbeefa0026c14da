"""How values are kept in fewer than 32 bits: the formats, and the rounding that lets small updates add up.

Like the formulas, this is written once for one element. Torch runs it, and the CPU compiler traces it.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

BLOCK = 32  # elements that share a scale, and the hash from which their random bits come
STATE = ("params", "mus", "momenta", "nus", "max_nus")  # the lists that formulas `keep`
GOLDEN = 0x61C88647  # 2³² / φ²: its multiples spread more evenly than random numbers
STEPS = 1 << 24  # after which the random bits repeat: float32 counts no further
CODE_DROPS = 19  # an 8-bit code keeps up to 4 of float32's 23 mantissa bits
HALF_NORMAL = 0x38800000  # the bits of the least normal float16


def extras_of(name: str) -> str:
    """The name under which a call holds the extras of an encoded list."""
    return f"{name}_extras"


def skipped_levels(dtype: torch.dtype) -> int:
    """The lowest quarter of the codes skip three levels each: a block's large values matter most."""
    return (torch.iinfo(dtype).max + 1) // 4 * 3


def in_blocks(dtypes: Mapping[str, torch.dtype]) -> bool:
    """Whether a call on these lists needs to know its blocks, for scales or for random bits."""
    return any(
        not dtype.is_floating_point or (name in STATE and dtype.itemsize < 4)
        for name, dtype in dtypes.items()
    )


def mix(h: Any) -> Any:
    """A bijection of 32-bit integers in which each bit changes all others: Chris Wellons's lowbias32."""
    h = (h ^ (h >> 16) & 0xFFFF) * 0x7FEB352D
    h = (h ^ (h >> 15) & 0x1FFFF) * -0x7B935975
    return h ^ (h >> 16) & 0xFFFF


class Elements:
    """The same positions in each list of a call. Formulas `load`, `store` and `keep` floats.

    A backend supplies the rest. Its floats support +, -, * and /. Its integers are signed, wrap around, and
    support +, -, *, //, &, |, ^, << and >>, also with Python's.
    """

    dtypes: Mapping[str, torch.dtype]  # by list
    step: Any  # an int32

    def has(self, name: str) -> bool:
        return name in self.dtypes

    def load(self, name: str) -> Any:
        if not self.has(extras_of(name)):
            return self.read(name)
        return self._decode(name, self.read_bits(name), self.read_bits(extras_of(name)))

    def store(self, name: str, value: Any) -> Any:
        """Writes the nearest value that the list can hold, and returns it."""
        if not self.has(extras_of(name)):
            return self.write(name, value)
        half = 1 << (self._dropped(name) - 1)
        return self._encode(name, self.bits(self.quiet(value)) + half, 2)

    def keep(self, name: str, value: Any) -> Any:
        """As `store`, but rounds away from zero with the probability that keeps the mean.

        Rounded to nearest, a value never moves by less than half of its last bit: a second moment stops
        decaying, and a weight stops learning.
        """
        dtype = self.dtypes[name]
        if dtype.itemsize >= 4:
            return self.write(name, value)
        if not dtype.is_floating_point:  # a NaN among moments also reaches the weight, which keeps it
            return self._encode(name, self.bits(value) + self._noise, self.low(self._noise) & 3)
        bits, dropped = self.bits(self.quiet(value)), self._dropped(name)
        noise = (self._noise if self.has(extras_of(name)) else self._turns >> 32 - dropped) & (
            1 << dropped
        ) - 1
        if dtype == torch.bfloat16:
            return self._encode(name, bits + noise, 0)
        # float16's subnormals are spaced like its least normal numbers, so they are rounded among those.
        subnormal = (bits & 0x7FFFFFFF) - HALF_NORMAL >> 31
        lift = self.floats((bits & -(1 << 31) | HALF_NORMAL) & subnormal)
        rounded = self.bits(self.floats(bits) + lift) + noise & -(1 << dropped)
        return self.write(name, self.floats(rounded) - lift)

    def _dropped(self, name: str) -> int:
        """How many of float32's mantissa bits the list lacks."""
        if self.dtypes[name] == torch.bfloat16:
            return 8 if self.has(extras_of(name)) else 16
        return 13 if self.dtypes[name] == torch.float16 else CODE_DROPS

    @cached_property
    def _noise(self) -> Any:
        """An element's random bits for its encoded lists: a hash of its block, flipped by one of its lane."""
        mask = (1 << CODE_DROPS) - 1
        return (self._hash(self.step) & mask) ^ (self.lane() * GOLDEN >> 13 & mask)

    @cached_property
    def _turns(self) -> Any:
        """For its 16-bit lists: a random start, and then even strides, so that errors cancel in time."""
        return self._hash(self.step * 0) + self.step * GOLDEN + self.lane() * GOLDEN

    def _hash(self, step: Any) -> Any:
        key, block, offset, gaps = self.place()
        in_leaf = block + offset
        for run, gap in gaps:
            in_leaf = in_leaf + block // run * gap
        return mix(mix(key + step * GOLDEN) ^ in_leaf)

    def _encode(self, name: str, bits: Any, quarters: Any) -> Any:
        """Cuts off the bits that the list lacks. All else is done on int16, of which a vector holds more.

        `quarters`, from 0 to 3, rounds the codes that stand for every fourth level.
        """
        dtype, values = self.dtypes[name], self.high(bits)
        if not self.has(extras_of(name)):
            self.write_bits(name, values)
            return self.join(values, 0)
        if dtype == torch.bfloat16:
            # The byte is signed, so that the bfloat16 is the nearest one.
            extras = self.low(bits) >> 8
            values = values - (extras >> 15)
        else:
            # A level is a magnitude's exponent and four mantissa bits. Codes count them from the block's
            # base, an integer too: no scale can underflow, and to encode what was decoded changes nothing.
            level, skipped = values >> 3 & 0xFFF, skipped_levels(dtype)
            extras = self.excess(self.block_max(level) | 3, torch.iinfo(dtype).max + skipped)
            height = self.excess(level, extras)
            code = self.maximum(height - skipped, height + quarters >> 2)
            values = code | values >> 15 & -0x80 if dtype.is_signed else code
        self.write_bits(name, values)
        self.write_bits(extras_of(name), extras)
        return self._decode(name, values, extras)

    def _decode(self, name: str, values: Any, extras: Any) -> Any:
        if self.dtypes[name] == torch.bfloat16:
            return self.join(values + (extras >> 15), extras << 8)
        dtype = self.dtypes[name]
        code = values & 0x7F if dtype.is_signed else values
        level = self.minimum(code << 2, code + skipped_levels(dtype)) + extras
        # What is too small for its block is zero, or if unsigned the base: updates are divided by those.
        if dtype.is_signed:
            return self.join(self.if_zero(code, 0, level) << 3 | values & -0x8000, 0)
        return self.join(level << 3, 0)

    def read(self, name: str) -> Any:
        """From a list of floats."""
        raise NotImplementedError

    def write(self, name: str, value: Any) -> Any:
        """To a list of floats. Returns the value as it was rounded, to nearest even."""
        raise NotImplementedError

    def read_bits(self, name: str) -> Any:
        """As int16, from a list of 8 or 16 bits. All elements of a block get its scale."""
        raise NotImplementedError

    def write_bits(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def place(self) -> tuple[Any, Any, Any, Sequence[tuple[Any, Any]]]:
        """One of `lists.place_rows` as int32, with the number of the element's block for the start."""
        raise NotImplementedError

    def lane(self) -> Any:
        """The element's position in its block."""
        raise NotImplementedError

    def block_max(self, value: Any) -> Any:
        """Of integers that are not negative."""
        raise NotImplementedError

    def ratio(self) -> Any:
        """This tensor's trust ratio."""
        raise NotImplementedError

    def sum_squares(self, *values: Any) -> None:
        """Adds the square of each value to a float64 sum of its own for this tensor."""
        raise NotImplementedError

    def quiet(self, value: Any) -> Any:
        """Clears a NaN's payload, which would carry into the sign when its bits are rounded."""
        raise NotImplementedError

    bits: Any  # float32 to int32, and back, keeping the bits
    floats: Any
    high: Any  # the halves of an int32, as int16
    low: Any
    join: Any  # (high, low) to the float32 with those bits
    excess: Any  # max(a - b, 0) of integers that are not negative
    sqrt: Any
    sign: Any
    maximum: Any
    minimum: Any  # of integers
    if_zero: Any  # (test, then, otherwise)
