"""Random inputs for the kernels, and the comparison with float64."""

from dataclasses import dataclass

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
GUARD = 7.0


@dataclass(frozen=True)
class Target:
    backend: str
    device: str
    examples: int

    @property
    def chunk(self):
        return 1 << (13 if self.backend == "triton" else 16)

    def for_all(self, check):
        """Calls `check` with seeded random cases."""

        @settings(
            max_examples=self.examples,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        )
        @given(st.data())
        def run(data):
            case = Case(self, data.draw)
            check(case)
            case.check_guards()

        run()


class Case:
    def __init__(self, target, draw):
        self.target, self.draw, self.buffers = target, draw, []
        edges = st.sampled_from([0, 1, 16, 1024, 1025, target.chunk, target.chunk + 1041])
        self.sizes = draw(st.lists(st.integers(0, 70) | edges, min_size=1, max_size=4))
        self.generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
        self.misaligned = draw(st.booleans())

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def tensors(self, dtype=None, *, positive=False):
        """Views with guard elements on both sides."""
        dtype, views = dtype or self.pick(*DTYPES), []
        for size in self.sizes:
            start = 8 + (self.pick(0, 1, 3) if self.misaligned else 0)
            buffer = torch.full((start + size + 20,), GUARD, dtype=dtype, device=self.target.device)
            values = torch.randn(size, generator=self.generator)
            views.append(buffer[start : start + size].copy_(values.abs() + 0.1 if positive else values))
            self.buffers.append((buffer, start, size))
        return views

    def poison(self, tensors):
        for tensor in tensors:
            if len(tensor) and (bad := self.pick(None, None, torch.inf, -torch.inf, torch.nan)):
                tensor[self.draw(st.integers(0, len(tensor) - 1))] = bad
        return tensors

    def scalars(self, options):
        """The options, with their numbers either as they are or as 0-d tensors."""

        def convert(value):
            if isinstance(value, tuple):
                return tuple(map(convert, value))
            if isinstance(value, bool):
                return value
            dtype = torch.int64 if isinstance(value, int) else torch.float64
            return torch.tensor(value, dtype=dtype, device=self.target.device)

        as_tensors = self.pick(False, True)
        converted = {name: convert(value) if as_tensors else value for name, value in options.items()}
        return converted | {"backend": self.target.backend}

    def check_guards(self):
        for buffer, start, size in self.buffers:
            assert (buffer[:start] == GUARD).all() and (buffer[start + size :] == GUARD).all()


def exact(tensors):
    return [tensor.to("cpu", torch.float64, copy=True) for tensor in tensors]


def assert_rounds_to(actual, expected):
    """Within one rounding to the stored dtype, plus the error of float32 arithmetic on values near 1."""
    for got, want in zip(actual, expected, strict=True):
        rtol = torch.finfo(got.dtype).eps / 2 + 1e-6
        torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=1e-6, equal_nan=True)


def assert_keeps(actual, expected):
    """State that is rounded stochastically is one of the two neighbours."""
    for got, want in zip(actual, expected, strict=True):
        rtol = torch.finfo(got.dtype).eps / (2 if got.dtype == torch.float32 else 1) + 1e-6
        torch.testing.assert_close(got.cpu().double(), want, rtol=rtol, atol=1e-6, equal_nan=True)


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        torch.testing.assert_close(got, want.to(got), rtol=0, atol=0, equal_nan=True)
