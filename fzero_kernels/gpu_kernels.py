"""The formulas in Triton. A program takes one chunk, so a single launch covers any number of tensors."""

# Triton reads annotations as the types of kernel arguments, so only compile-time ones have any.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

import triton
import triton.language as tl

from fzero_kernels.formulas import GOLDEN, Coefficients

# Eight elements for each of 128 threads, so that 16-bit loads are 16 bytes wide too.
BLOCK = tl.constexpr(1024)
# Every formula gets these six pointers. One to ABSENT stands for a list that was not given.
PARAMS, GRADS, MUS, NUS, MAX_NUS, COPIES = (tl.constexpr(slot) for slot in range(6))
ABSENT = tl.constexpr(tl.int8)
# The table that `derive` writes has the coefficients, then the skip flag.
SKIP = tl.constexpr(len(Coefficients._fields))
STRIDE = tl.constexpr(GOLDEN)


@triton.jit
def _load(pointer, at, mask):
    # bfloat16 is converted on its bits, here and in `_store`, so that the interpreter agrees with a GPU.
    value = tl.load(pointer + at, mask)
    if pointer.dtype.element_ty == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def _store(pointer, at, mask, value):
    """Writes the value, and returns it as it was rounded."""
    if pointer.dtype.element_ty == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        tl.store(pointer + at, bits.to(tl.uint16).to(tl.bfloat16, bitcast=True), mask)
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif pointer.dtype.element_ty != ABSENT:
        narrow = value.to(pointer.dtype.element_ty)
        tl.store(pointer + at, narrow, mask)
        value = narrow.to(tl.float32)
    return value


@triton.jit
def _dither(pointer, value, offset):
    if pointer.dtype.element_ty != tl.float32:
        DROPPED: tl.constexpr = 16 if pointer.dtype.element_ty == tl.bfloat16 else 13
        bits = value.to(tl.int32, bitcast=True) + (offset.to(tl.int32) >> (16 - DROPPED))
        value = tl.where(value != value, value, (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True))
    return value


@triton.jit
def _store_params(x, at, mask, p):
    return _store(x[COPIES], at, mask, _store(x[PARAMS], at, mask, p))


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
def sgd(x, at, mask, k, ratio, NESTEROV: tl.constexpr):
    p = _load(x[PARAMS], at, mask)
    g = _load(x[GRADS], at, mask) * k.scale + p * k.weight_decay
    if x[MUS].dtype.element_ty != ABSENT:
        momentum = tl.where(k.history == 0, g, _load(x[MUS], at, mask) * k.beta1 + g * k.rest2)
        _store(x[MUS], at, mask, momentum)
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
    if x[MAX_NUS].dtype.element_ty != ABSENT:
        peak = tl.maximum(_load(x[MAX_NUS], at, mask), nu, tl.PropagateNan.ALL)
        _store(x[MAX_NUS], at, mask, peak)
    _store(x[MUS], at, mask, mu)
    _store(x[NUS], at, mask, _dither(x[NUS], nu, k.dither))
    return _store_params(x, at, mask, p - _direction(k, mu, peak, False) * k.lr), g


@triton.jit
def lion(x, at, mask, k, ratio, _: tl.constexpr):
    mu = _load(x[MUS], at, mask)
    g = _load(x[GRADS], at, mask) * k.scale
    _store(x[MUS], at, mask, _dither(x[MUS], mu * k.beta2 + g * k.rest2, k.dither))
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
    mu = _store(x[MUS], at, mask, mu)
    nu = _store(x[NUS], at, mask, _dither(x[NUS], nu, k.dither))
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
        pointers += (_pointer(addresses[slot], TYPES[slot], ALIGNMENT),)
    return pointers


@triton.jit
def _square(value):
    return value.to(tl.float64) * value.to(tl.float64)


@triton.jit
def sweep(
    tables, counts, owners, derived, ratios, sums,
    FORMULA: tl.constexpr, VARIANT: tl.constexpr, SUMS: tl.constexpr, TYPES: tl.constexpr,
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
    for slot in tl.static_range(6):
        addresses += (tl.load(tables[slot] + chunk),)
        low_bits |= addresses[slot] & 15
    lanes = tl.arange(0, BLOCK)
    first = tl.zeros((BLOCK,), tl.float64)
    second = tl.zeros((BLOCK,), tl.float64)

    # Whole blocks of an aligned chunk move 16 bytes at a time; what is left moves under a mask.
    block = tl.zeros((), tl.int32)
    whole = tl.where(low_bits == 0, count // BLOCK, 0)
    while block < whole:
        a, b = FORMULA(_pointers(addresses, TYPES, 16), block * BLOCK + lanes, None, k, ratio, VARIANT)
        first += _square(a)
        second += _square(b)
        block += 1
    while block * BLOCK < count:
        at = block * BLOCK + lanes
        a, b = FORMULA(_pointers(addresses, TYPES, 2), at, at < count, k, ratio, VARIANT)
        first += tl.where(at < count, _square(a), 0.0)
        second += tl.where(at < count, _square(b), 0.0)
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
    turns = t * tl.full((), STRIDE, tl.float64)
    values = (
        _scalar(scale), rate, b1, b2, _scalar(eps), decay, 1 - b1, 1 - b2,
        _unbias(b1, t, UNBIAS), tl.sqrt(unbias2), 1 - rate * decay, (t - 1) * b1, _scalar(eps) / unbias2,
        tl.floor((turns - tl.floor(turns)) * 65536), _scalar(skip),
    )  # fmt: skip
    for index in tl.static_range(SKIP + 1):
        tl.store(derived + index, values[index].to(tl.float32))


@triton.jit
def _scale_block(dst, src, at, mask, weight, ADD: tl.constexpr):
    term = tl.where(weight == 0, 0.0, _load(src, at, mask) * weight)
    if ADD:
        term += _load(dst, at, mask)
    _store(dst, at, mask, term)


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
