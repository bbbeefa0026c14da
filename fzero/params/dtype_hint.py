"""Explains the errors that a 16-bit weight gives when it meets a tensor of another dtype."""

from collections.abc import Iterator
from contextlib import contextmanager

from fzero.lowering.plan import Plan


@contextmanager
def dtype_hint(plan: Plan) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if plan.precision.dtype is not None and ("dtype" in str(error) or "scalar type" in str(error)):
            error.add_note(_hint(plan))
        raise


def _hint(plan: Plan) -> str:
    dtype, inputs = plan.precision.dtype, "cast the inputs, or pass cast_batch=True to mixed_precision"
    floats = (leaf for leaf in plan.tree.leaves if leaf.kind == "buffer" and leaf.dtype.is_floating_point)
    buffers = [leaf.path for leaf in floats if leaf.dtype != dtype and not leaf.origin.fp32]
    if not buffers:
        return f"fzero: the weights are {dtype}; {inputs}. With autocast=True, torch casts for each operation"
    return (
        f"fzero: the weights are {dtype}, but buffers such as {buffers[:3]} keep their own dtype; pass "
        "autocast=True to mixed_precision, or cast where one is used, as in buffer.to(x.dtype). If an input "
        f"is the cause, {inputs}"
    )
