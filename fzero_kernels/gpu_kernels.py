"""The formulas in Triton. A program takes one chunk, so a single launch covers any number of tensors."""

# Triton reads annotations as the types of kernel arguments, so only compile-time ones have any.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from fzero_kernels import encodings
from fzero_kernels.formulas import Coefficients

# Eight elements for each of 128 threads, so that 16-bit loads are 16 bytes wide too.
BLOCK = tl.constexpr(1024)
# Every formula gets these six lists, each a pointer to its values and one to its extras.
PARAMS, GRADS, MUS, NUS, MAX_NUS, COPIES = (tl.constexpr(slot) for slot in range(6))
ABSENT = tl.constexpr(tl.int64)  # what the pointer to a list that was not given points to
# The table that `derive` writes has the coefficients, then the skip flag.
SKIP = tl.constexpr(len(Coefficients._fields))
# A row of the 1,024 elements is a block of `encodings`.
ROW, ROWS = tl.constexpr(encodings.BLOCK), tl.constexpr(BLOCK.value // encodings.BLOCK)
GOLDEN, STEPS = tl.constexpr(encodings.GOLDEN), tl.constexpr(encodings.STEPS)
CODE_DROPS, CODE_UNIT = tl.constexpr(encodings.CODE_DROPS), tl.constexpr(1 << encodings.CODE_DROPS)
SKIPPED = tl.constexpr(encodings.skipped_levels(torch.uint8))  # and half as many by signed codes
HALF_NORMAL = tl.constexpr(encodings.HALF_NORMAL)


class Spot(NamedTuple):
    """The elements at hand."""

    elements: Any
    rows: Any
    noise: Any
    turns: Any


@triton.jit
def _read(pointer, at, mask):
    # bfloat16 is converted on its bits, here and in `_write`, so that the interpreter agrees with a GPU.
    value = tl.load(pointer + at, mask)
    if pointer.dtype.element_ty == tl.bfloat16:
        value = _floats(value.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    return value.to(tl.float32)


@triton.jit
def _write(pointer, at, mask, value):
    """Writes the value, and returns it as it was rounded."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = _bits(value)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(pointer + at, bits.to(tl.int16).to(tl.bfloat16, bitcast=True), mask)
        value = _floats(bits << 16)
    elif pointer.dtype.element_ty != ABSENT:
        narrow = value.to(pointer.dtype.element_ty)
        tl.store(pointer + at, narrow, mask)
        value = narrow.to(tl.float32)
    return value


@triton.jit
def _bits(value):
    """Without a NaN's payload, which would carry into the sign when they are rounded."""
    return tl.where(value != value, 0x7FC00000, value.to(tl.int32, bitcast=True))


@triton.jit
def _floats(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _spread(by_row):
    return tl.reshape(tl.broadcast_to(by_row[:, None], (ROWS, ROW)), (BLOCK,))


@triton.jit
def _row_max(value):
    return tl.max(tl.reshape(value, (ROWS, ROW)), 1)


@triton.jit
def _mix(h):
    h = (h ^ ((h >> 16) & 0xFFFF)) * 0x7FEB352D
    h = (h ^ ((h >> 15) & 0x1FFFF)) * -0x7B935975
    return h ^ ((h >> 16) & 0xFFFF)


@triton.jit
def _spot(number, place, k):
    """The chunk's run `number` of 1,024 elements. The random bits are those of `encodings.Elements`."""
    lanes, rows = tl.arange(0, BLOCK), number * ROWS + tl.arange(0, ROWS)
    noise, turns = lanes, lanes
    if len(place) > 0:
        block = place[1] + rows
        in_leaf = block + place[2]
        for gap in tl.static_range(3, len(place), 2):
            in_leaf += block // place[gap] * place[gap + 1]
        by_row = _mix(_mix(place[0] + k.step.to(tl.int32) * GOLDEN) ^ in_leaf)
        noise = (_spread(by_row) ^ ((lanes % ROW * GOLDEN) >> 13)) & (CODE_UNIT - 1)
        turns = _spread(_mix(_mix(place[0]) ^ in_leaf)) + (k.step.to(tl.int32) + lanes % ROW) * GOLDEN
    return Spot(number * BLOCK + lanes, rows, noise, turns)


@triton.jit
def _decode(code, base, SIGNED: tl.constexpr):
    if SIGNED:
        size = code & 0x7F
        level = tl.where(size == 0, 0, tl.minimum(size << 2, size + SKIPPED // 2) + base)
        bits = (level << CODE_DROPS) | (code >> 7 << 31)
    else:
        bits = (tl.minimum(code << 2, code + SKIPPED) + base) << CODE_DROPS
    return _floats(bits)


@triton.jit
def _load(pair, at, mask):
    values, extras = pair
    if extras.dtype.element_ty == ABSENT:
        value = _read(values, at.elements, mask)
    elif extras.dtype.element_ty == tl.int8:
        low = tl.load(extras + at.elements, mask).to(tl.int32) << 8
        value = _floats(_read(values, at.elements, mask).to(tl.int32, bitcast=True) + low)
    else:
        base = tl.load(extras + at.rows, None if mask is None else _row_max(mask.to(tl.int32)) > 0)
        code = tl.load(values + at.elements, mask).to(tl.int32)
        value = _decode(code, _spread(base.to(tl.int32)), values.dtype.element_ty == tl.int8)
    return value


@triton.jit
def _encode(pair, at, mask, bits, quarters):
    """Cuts off the bits that an encoded list lacks, and returns what is left."""
    values, extras = pair
    if extras.dtype.element_ty == tl.int8:
        high = ((bits + 0x8000) >> 16).to(tl.int16)
        tl.store(values + at.elements, high.to(tl.bfloat16, bitcast=True), mask)
        tl.store(extras + at.elements, (bits >> 8).to(tl.int8), mask)
        value = _floats(bits & -0x100)
    else:
        level = (bits >> CODE_DROPS) & 0xFFF
        skipped = SKIPPED // 2 if values.dtype.element_ty == tl.int8 else SKIPPED
        base = _row_max(level if mask is None else tl.where(mask, level, 0)) | 3
        base = tl.maximum(base - skipped - (127 if values.dtype.element_ty == tl.int8 else 255), 0)
        height = tl.maximum(level - _spread(base), 0)
        code = tl.maximum(height - skipped, (height + quarters) >> 2)
        if values.dtype.element_ty == tl.int8:
            code |= (bits >> 31) & -0x80
        tl.store(values + at.elements, code.to(values.dtype.element_ty), mask)
        tl.store(
            extras + at.rows, base.to(tl.int16), None if mask is None else _row_max(mask.to(tl.int32)) > 0
        )
        value = _decode(code, _spread(base), values.dtype.element_ty == tl.int8)
    return value


@triton.jit
def _store(pair, at, mask, value):
    """As `Elements.store`."""
    values, extras = pair
    if extras.dtype.element_ty == ABSENT:
        value = _write(values, at.elements, mask, value)
    else:
        half = 0x80 if extras.dtype.element_ty == tl.int8 else CODE_UNIT // 2
        value = _encode(pair, at, mask, _bits(value) + half, 2)
    return value


@triton.jit
def _keep(pair, at, mask, value):
    """As `Elements.keep`."""
    values, extras = pair
    if extras.dtype.element_ty != ABSENT:
        noise = at.noise & 0xFF if extras.dtype.element_ty == tl.int8 else at.noise
        value = _encode(pair, at, mask, _bits(value) + noise, noise & 3)
    else:
        if values.dtype.element_ty == tl.bfloat16:
            value = _floats((_bits(value) + ((at.turns >> 16) & 0xFFFF)) & -0x10000)
        elif values.dtype.element_ty == tl.float16:
            bits = _bits(value)
            lift = _floats(((bits >> 31 << 31) | HALF_NORMAL) & (((bits & 0x7FFFFFFF) - HALF_NORMAL) >> 31))
            value = _floats((_bits(value + lift) + ((at.turns >> 19) & 0x1FFF)) & -0x2000) - lift
        value = _write(values, at.elements, mask, value)
    return value


@triton.jit
def _store_params(x, at, mask, p):
    return _store(x[COPIES], at, mask, _keep(x[PARAMS], at, mask, p))


@triton.jit
def _moments(x, at, mask, k, g):
    mu = _load(x[MUS], at, mask) * k.beta1 + g * k.rest1
    return mu, _load(x[NUS], at, mask) * k.beta2 + g * k.rest2 * g


@triton.jit
def _direction(k, mu, nu, EPS_INSIDE_SQRT: tl.constexpr):
    root = tl.sqrt_rn(nu + k.inner_eps) * k.root2 if EPS_INSIDE_SQRT else tl.sqrt_rn(nu) * k.root2 + k.eps
    return tl.div_rn(mu, root) * k.unbias1


# Each formula returns two values, of which `sweep` sums the squares of the first SUMS.


@triton.jit
def squares(x, at, mask, k, ratio, _: tl.constexpr):
    g = _load(x[GRADS], at, mask)
    return g, g


@triton.jit
def recode(x, at, mask, k, ratio, STOCHASTIC: tl.constexpr):
    value = _load(x[GRADS], at, mask)
    return _keep(x[PARAMS], at, mask, value) if STOCHASTIC else _store(x[PARAMS], at, mask, value), value


@triton.jit
def sgd(x, at, mask, k, ratio, NESTEROV: tl.constexpr):
    p = _load(x[PARAMS], at, mask)
    g = _load(x[GRADS], at, mask) * k.scale + p * k.weight_decay
    if x[MUS][0].dtype.element_ty != ABSENT:
        momentum = tl.where(k.history == 0, g, _load(x[MUS], at, mask) * k.beta1 + g * k.rest2)
        _keep(x[MUS], at, mask, momentum)
        g = g + momentum * k.beta1 if NESTEROV else momentum
    return _store_params(x, at, mask, p - g * k.lr), g


@triton.jit
def adam(x, at, mask, k, ratio, DECOUPLED: tl.constexpr):
    p = _load(x[PARAMS], at, mask)
    g = _load(x[GRADS], at, mask) * k.scale
    if DECOUPLED:
        p = p * k.shrink
    else:
        g = g + p * k.weight_decay
    mu, nu = _moments(x, at, mask, k, g)
    peak = nu
    if x[MAX_NUS][0].dtype.element_ty != ABSENT:
        peak = tl.maximum(_load(x[MAX_NUS], at, mask), nu, tl.PropagateNan.ALL)
        _keep(x[MAX_NUS], at, mask, peak)
    _keep(x[MUS], at, mask, mu)
    _keep(x[NUS], at, mask, nu)
    return _store_params(x, at, mask, p - _direction(k, mu, peak, False) * k.lr), g


@triton.jit
def lion(x, at, mask, k, ratio, _: tl.constexpr):
    mu = _load(x[MUS], at, mask)
    g = _load(x[GRADS], at, mask) * k.scale
    _keep(x[MUS], at, mask, mu * k.beta2 + g * k.rest2)
    blend = mu * k.beta1 + g * k.rest1
    sign = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend))
    return _store_params(x, at, mask, _load(x[PARAMS], at, mask) * k.shrink - sign * k.lr), g


@triton.jit
def average(x, at, mask, k, ratio, _: tl.constexpr):
    mean = _load(x[MUS], at, mask)
    return _store(x[MUS], at, mask, mean + (_load(x[PARAMS], at, mask) - mean) * k.rest1), mean


@triton.jit
def lamb_moments(x, at, mask, k, ratio, EPS_INSIDE_SQRT: tl.constexpr):
    p = _load(x[PARAMS], at, mask)
    mu, nu = _moments(x, at, mask, k, _load(x[GRADS], at, mask) * k.scale)
    mu = _keep(x[MUS], at, mask, mu)
    nu = _keep(x[NUS], at, mask, nu)
    return p, _direction(k, mu, nu, EPS_INSIDE_SQRT) + p * k.weight_decay


@triton.jit
def lamb_apply(x, at, mask, k, ratio, EPS_INSIDE_SQRT: tl.constexpr):
    p = _load(x[PARAMS], at, mask)
    u = _direction(k, _load(x[MUS], at, mask), _load(x[NUS], at, mask), EPS_INSIDE_SQRT) + p * k.weight_decay
    return _store_params(x, at, mask, p - u * (ratio * k.lr)), u


@triton.jit
def _pointer(address, TYPE: tl.constexpr, ALIGNMENT: tl.constexpr):
    return tl.multiple_of(address.to(tl.pointer_type(TYPE)), ALIGNMENT)


@triton.jit
def _pointers(addresses, TYPES: tl.constexpr, ALIGNMENT: tl.constexpr):
    pointers = ()
    for slot in tl.static_range(6):
        values = _pointer(addresses[slot], TYPES[slot], ALIGNMENT)
        extras = _pointer(
            addresses[6 + slot], TYPES[6 + slot], ALIGNMENT if TYPES[6 + slot] == tl.int8 else 1
        )
        pointers += ((values, extras),)
    return pointers


@triton.jit
def _square(value):
    return value.to(tl.float64) * value.to(tl.float64)


@triton.jit
def sweep(
    tables, counts, owners, places, derived, ratios, sums,
    FORMULA: tl.constexpr, VARIANT: tl.constexpr, SUMS: tl.constexpr, TYPES: tl.constexpr,
    PLACE_WIDTH: tl.constexpr,
):  # fmt: skip
    """Runs a formula over chunk `program_id`. Chunk addresses are 64-bit; only offsets within one are 32."""
    chunk = tl.program_id(0).to(tl.int64)
    count = tl.load(counts + chunk).to(tl.int32)
    k = 0.0
    if derived is not None:
        count = tl.where(tl.load(derived + SKIP) != 0, 0, count)
        k = Coefficients(
            tl.load(derived), tl.load(derived + 1), tl.load(derived + 2), tl.load(derived + 3),
            tl.load(derived + 4), tl.load(derived + 5), tl.load(derived + 6), tl.load(derived + 7),
            tl.load(derived + 8), tl.load(derived + 9), tl.load(derived + 10), tl.load(derived + 11),
            tl.load(derived + 12), tl.load(derived + 13),
        )  # fmt: skip
    ratio = 1.0
    if ratios is not None:
        ratio = tl.load(ratios + tl.load(owners + chunk))
    addresses = ()
    low_bits = tl.zeros((), tl.int64)
    for slot in tl.static_range(12):
        addresses += (tl.load(tables[slot] + chunk),)
        if TYPES[slot] != tl.int16:  # scales are read one by one
            low_bits |= addresses[slot] & 15
    place = ()
    for column in tl.static_range(PLACE_WIDTH):
        place += (tl.load(places + chunk * PLACE_WIDTH + column).to(tl.int32),)
    first = tl.zeros((BLOCK,), tl.float64)
    second = tl.zeros((BLOCK,), tl.float64)

    # Whole blocks of an aligned chunk move 16 bytes at a time; what is left moves under a mask.
    block = tl.zeros((), tl.int32)
    whole = tl.where(low_bits == 0, count // BLOCK, 0)
    while block < whole:
        a, b = FORMULA(_pointers(addresses, TYPES, 16), _spot(block, place, k), None, k, ratio, VARIANT)
        first += _square(a)
        second += _square(b)
        block += 1
    while block * BLOCK < count:
        at = _spot(block, place, k)
        mask = at.elements < count
        a, b = FORMULA(_pointers(addresses, TYPES, 1), at, mask, k, ratio, VARIANT)
        first += tl.where(mask, _square(a), 0.0)
        second += tl.where(mask, _square(b), 0.0)
        block += 1
    if SUMS > 0:
        tl.store(sums + chunk * SUMS, tl.sum(first))
    if SUMS > 1:
        tl.store(sums + chunk * SUMS + 1, tl.sum(second))


@triton.jit
def add_chunks(partial, bounds, totals, SUMS: tl.constexpr):
    """Adds up one of the sums of one tensor's chunks, in a fixed order."""
    tensor, column = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(bounds + tensor), tl.load(bounds + tensor + 1)
    total = tl.zeros((BLOCK,), tl.float64)
    while start < end:
        at = start + tl.arange(0, BLOCK)
        total += tl.load(partial + at * SUMS + column, at < end, 0.0)
        start += BLOCK
    tl.store(totals + tensor * SUMS + column, tl.sum(total))


@triton.jit
def _scalar(value):
    """Reads a 0-d tensor, or a float64 that was passed as its bits: Triton would round a float argument."""
    if value.dtype.is_ptr():
        number = tl.load(value).to(tl.float64)
    else:
        number = value.to(tl.int64).to(tl.float64, bitcast=True)
    return number


@triton.jit
def _unbias(beta, step, UNBIAS: tl.constexpr):
    return 1 / (1 - tl.exp(step * tl.log(beta))) if UNBIAS else tl.full((), 1, tl.float64)


@triton.jit(do_not_specialize=["skip", "scale", "step", "lr", "beta1", "beta2", "eps", "weight_decay"])
def derive(derived, skip, scale, step, lr, beta1, beta2, eps, weight_decay, UNBIAS: tl.constexpr):
    """`formulas.coefficients` on the device, so that the host never reads a scalar."""
    t, rate, b1, b2, decay = _scalar(step), _scalar(lr), _scalar(beta1), _scalar(beta2), _scalar(weight_decay)
    unbias2 = _unbias(b2, t, UNBIAS)
    values = (
        _scalar(scale), rate, b1, b2, _scalar(eps), decay, 1 - b1, 1 - b2,
        _unbias(b1, t, UNBIAS), tl.sqrt(unbias2), 1 - rate * decay, (t - 1) * b1, _scalar(eps) / unbias2,
        t - tl.floor(t / STEPS) * STEPS, _scalar(skip),
    )  # fmt: skip
    for index in tl.static_range(SKIP + 1):
        tl.store(derived + index, values[index].to(tl.float32))


@triton.jit
def _scale_block(dst, src, at, mask, weight, ADD: tl.constexpr):
    term = tl.where(weight == 0, 0.0, _read(src, at, mask) * weight)
    if ADD:
        term += _read(dst, at, mask)
    _write(dst, at, mask, term)


@triton.jit(do_not_specialize=["count", "weight"])
def scale_into(dst, src, count, weight, ADD: tl.constexpr):
    """Takes its two pointers directly, because a gradient has a new address at every call."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    factor = _scalar(weight).to(tl.float32)
    if start + BLOCK <= count:
        _scale_block(dst, src, at, None, factor, ADD)
    else:
        _scale_block(dst, src, at, at < count, factor, ADD)
