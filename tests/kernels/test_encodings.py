"""State in fewer than 32 bits, against float64 and against the formats as the docs define them."""

import math

import pytest
import torch

import fzero_kernels as fk
from fzero_kernels.lists import Encoded, Place, ShardList
from fzero_kernels.ops import recode_
from tests.kernels.cases import assert_same

FORMATS = ["24 bits", "signed", "unsigned"]
NARROW = [*FORMATS, torch.bfloat16, torch.float16]
MANTISSA = {"24 bits": 15, "signed": 4, "unsigned": 4, torch.bfloat16: 7, torch.float16: 10}


def zeros(form, size, device):
    """Misaligned if its size is odd."""

    def part(count, dtype):
        return torch.zeros(count + size % 2, dtype=dtype, device=device)[size % 2 :]

    if form == "24 bits":
        return Encoded(part(size, torch.bfloat16), part(size, torch.int8))
    if form in FORMATS:
        codes = part(size, torch.int8 if form == "signed" else torch.uint8)
        return Encoded(codes, part(math.ceil(size / 32), torch.int16))
    return part(size, form)


def encoded(form, values, target, **options):
    result = zeros(form, len(values), target.device)
    recode_([result], [values.to(target.device)], backend=target.backend, **options)
    return result


def decoded(tensor):
    """In float64, by the definitions."""
    if isinstance(tensor, torch.Tensor):
        return tensor.cpu().double()
    values, extras = tensor.values.cpu(), tensor.extras.cpu().int()
    if values.dtype == torch.bfloat16:
        return (values.view(torch.int16).int() * 65536 + extras * 256).view(torch.float32).double()
    signed = values.dtype == torch.int8
    size = values.int() % 128 if signed else values.int()
    coarse = size.clamp(max=32 if signed else 64)
    level = extras.repeat_interleave(32)[: len(size)] + 4 * coarse + (size - coarse)
    exponent, fraction = (level // 16).double(), (level % 16).double() / 16
    magnitude = torch.where(exponent > 0, (1 + fraction) * 2 ** (exponent - 127), fraction * 2.0**-126)
    return torch.where(values < 0, -magnitude, magnitude) * (size > 0) if signed else magnitude


def last_bit(form, values):
    least = -14 if form == torch.float16 else -126
    bit = (values.abs().log2().floor().clamp(min=least) - MANTISSA[form]).exp2()
    if form not in ("signed", "unsigned"):
        return bit
    # Codes lose two bits far below their block's largest value, and near the least float32.
    blocks = torch.nn.functional.pad(values.abs(), (0, -len(values) % 32)).view(-1, 32)
    largest = blocks.amax(1).repeat_interleave(32)[: len(values)]
    fine = values.abs() > (largest * 2.0 ** (-5 if form == "signed" else -11)).clamp(min=2.0**-111)
    return torch.where(fine, bit, 4 * bit)


def spread(size, seed, form=None):
    """Within a factor of 2,000 of each other, so that a block holds them all."""
    generator = torch.Generator().manual_seed(seed)
    values = (torch.rand(size, generator=generator) * -7).exp()
    return values if form == "unsigned" else values * torch.randn(size, generator=generator).sign()


def assert_neighbours(form, actual, expected, slack=0.0):
    error = (decoded(actual) - expected).abs()
    assert (error <= last_bit(form, expected) * 1.001 + slack).all()


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("scale", [1.0, 1e-30, 1e-39, 1e37])
def test_values_of_any_size_round_to_nearest_and_decode_exactly(target, form, scale):
    values = spread(1100 + (scale == 1), 0, form) * scale
    small = encoded(form, values, target)
    # A coarse code is rounded twice: to a level, and then to every fourth.
    most = 1 / 2 if form == "24 bits" else 1 / 2 + 1 / 8
    assert ((decoded(small) - values).abs() <= most * last_bit(form, values.double())).all()
    back = encoded(torch.float32, small.values.new_zeros(len(values), dtype=torch.float32), target)
    recode_([back], [small], backend=target.backend)
    assert_same([back], [decoded(small)])
    if form == "24 bits":
        assert (
            (small.values.cpu() - back.cpu()).abs() <= last_bit(torch.bfloat16, back.cpu().double()) / 2
        ).all()
    else:
        assert_same([back], [back.bfloat16()])


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("step", [None, 5])
def test_encoding_what_was_decoded_gives_the_same_bytes(target, form, step):
    values = spread(1100, 1, form) ** 9  # far more than a block can hold
    values[64:96] = 0
    first = encoded(form, values, target, step=3)
    second = encoded(form, decoded(first).float(), target, step=step)
    assert_same([decoded(second), second.extras], [decoded(first), first.extras])
    assert not decoded(first)[64:96].any()


def test_what_is_too_small_for_its_block_becomes_zero_or_if_unsigned_the_least_value(target):
    values = torch.tensor([1.0, 2.0**-13, 2.0**-15, 2.0**-27, 2.0**-40, 0.0])
    assert decoded(encoded("signed", -values, target)).tolist() == [-1, -(2**-13), 0, 0, 0, 0]
    least = 1.25 * 2**-28
    assert decoded(encoded("unsigned", values, target)).tolist() == [*values[:4].tolist(), least, least]


@pytest.mark.parametrize("form", ["24 bits", torch.bfloat16, torch.float16])
@pytest.mark.parametrize("step", [None, 1])
def test_a_weight_keeps_inf_and_every_nan(target, form, step):
    values = torch.tensor([0x7F800000, -0x800000, 0x7FFFFFFF, -1, 0x7F800001] * 8).int().view(torch.float32)
    assert_same([decoded(encoded(form, values, target, step=step))], [values])


@pytest.mark.parametrize("form", NARROW)
def test_stochastic_rounding_keeps_the_mean_over_positions_and_over_steps(target, form):
    # Each is a 16th of the way to its upper neighbour. The second is subnormal in float16.
    for low in (1.0, 2.0**-20):
        bit = last_bit(form, torch.tensor([low], dtype=torch.float64)).item()
        values = torch.full((4096,), low + bit / 16)
        ups = torch.stack(
            [(decoded(encoded(form, values, target, step=s)) - low) / bit for s in (1, 2, 3, 4)]
        )
        assert set(ups.unique().tolist()) == {0, 1}
        assert ups.mean().item() == pytest.approx(1 / 16, abs=0.008)
        # Encoded steps are independent. Those of 16 bits stride, so that no rare event comes twice in a row.
        twice = (ups[:-1] * ups[1:]).mean().item()
        assert twice == pytest.approx(1 / 256 if form in FORMATS else 0, abs=0.003)


@pytest.mark.parametrize(("form", "low"), [("signed", 2.0**-10), ("unsigned", 2.0**-20)])
def test_coarse_codes_keep_the_mean_too(target, form, low):
    values = torch.full((256, 32), 1.9 * low).index_fill_(1, torch.tensor(0), 1.0).flatten()
    rounded = decoded(encoded(form, values, target, step=1)).view(256, 32)[:, 1:] / low
    assert rounded.unique().tolist() == [1.75, 2.0]
    assert rounded.mean().item() == pytest.approx(1.9, abs=0.004)


def adam(p, g, mu, nu, peak, **options):
    fk.adam_(p, g, mu, nu, max_nus=peak, weight_decay=0.1, **options)


UPDATES = {
    "adam": lambda p, g, mu, nu, peak, **options: adam(p, g, mu, nu, None, **options),
    "amsgrad": adam,
    "sgd": lambda p, g, mu, nu, peak, **options: fk.sgd_(p, g, mu, momentum=0.9, **options),
    "lion": lambda p, g, mu, nu, peak, **options: fk.lion_(p, g, mu, **options),
    "lamb": lambda p, g, mu, nu, peak, **options: fk.lamb_(p, g, mu, nu, **options),
}
LOW_BIT = ["24 bits", torch.bfloat16, "signed", "unsigned", "unsigned"]


def state(forms, size, target):
    values = [spread(size, seed, "unsigned" if seed > 2 else None) for seed in range(5)]
    return [encoded(form, each, target) for form, each in zip(forms, values, strict=True)]


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_of_encoded_state_is_float64s_rounded_to_a_neighbour(target, name):
    tensors = state(LOW_BIT, target.chunk + 1071, target)
    p, g, mu, nu, peak = map(decoded, tensors)
    UPDATES[name](*([tensor] for tensor in tensors), step=3, lr=0.01, backend=target.backend)
    if name == "sgd":
        mu = 0.9 * mu + g
        p -= 0.01 * mu
    elif name == "lion":
        blend, mu = 0.9 * mu + 0.1 * g, 0.99 * mu + 0.01 * g
        # Where the terms cancel, float32 may find another sign.
        p = torch.where(blend.abs() > 1e-7, p - 0.01 * blend.sign(), decoded(tensors[0]))
    else:
        mu, nu = 0.9 * mu + 0.1 * g, 0.999 * nu + 0.001 * g * g
        peak = peak.maximum(nu) if name == "amsgrad" else peak
        if name == "lamb":  # its second pass reads the moments as they were stored
            u = decoded(tensors[2]) / (1 - 0.9**3) / ((decoded(tensors[3]) / (1 - 0.999**3)).sqrt() + 1e-6)
            p -= 0.01 * u * p.norm() / u.norm()
        else:
            root = ((peak if name == "amsgrad" else nu) / (1 - 0.999**3)).sqrt()
            p = 0.999 * p - 0.01 * mu / (1 - 0.9**3) / (root + 1e-8)
    assert_neighbours("24 bits", tensors[0], p, slack=3e-8)
    assert_neighbours("signed", tensors[2], mu, slack=2**-12)  # what cancels may be too small for its block
    assert_neighbours("unsigned", tensors[3], nu)
    assert_neighbours("unsigned", tensors[4], peak)


def test_an_average_and_a_sum_read_encoded_tensors(target):
    masters, mean = encoded("24 bits", spread(70, 0), target), torch.zeros(70, device=target.device)
    fk.average_([mean], [masters], decay=0.5, backend=target.backend)
    assert_same([mean], [decoded(masters) / 2])
    squares = fk.sum_squares([masters], backend=target.backend)
    assert squares.item() == pytest.approx(decoded(masters).square().sum().item(), rel=1e-12)


@pytest.mark.parametrize("forms", [LOW_BIT, [torch.bfloat16] * 5, [torch.float16] * 5])
def test_parts_that_know_their_places_get_the_bits_of_the_whole(target, forms):
    size, options = target.chunk + 1101, {"step": 7, "lr": 0.01, "backend": target.backend}
    whole, parted = state(forms, size, target), state(forms, size, target)
    adam(ShardList(whole[:1], places=[Place(9)]), *([tensor] for tensor in whole[1:]), **options)
    cuts = [slice(1120, size), slice(0, 32), slice(32, 32), slice(32, 1120)]
    places = [Place(9, cut.start) for cut in cuts]
    adam(*(ShardList([tensor[cut] for cut in cuts], places=places) for tensor in parted), **options)
    assert_same(map(decoded, parted), map(decoded, whole))


def test_a_box_gets_the_random_bits_of_its_place_in_the_whole(target):
    values = spread(3 * 4 * 128, 0)
    whole = decoded(encoded("signed", values, target, step=2))
    box = (slice(1, 3), slice(2, 4), slice(64, 128))
    part = zeros("signed", 256 - 32, target.device)
    place = Place(0, start=32, offset=512 + 2 * 128 + 64, gaps=((64, 64), (128, 256)))
    source = values.view(3, 4, 128)[box].flatten()[32:].to(target.device)
    recode_(ShardList([part], places=[place]), [source], step=2, backend=target.backend)
    assert_same([decoded(part)], [whole.view(3, 4, 128)[box].flatten()[32:]])


@pytest.mark.parametrize("form", NARROW)
def test_all_backends_round_to_the_same_bits(target, form):
    def rounded(backend, device, key):
        result, values = zeros(form, 1101, device), spread(1101, 0, form) ** 3
        place = Place(key, start=1 << 33, offset=96, gaps=((64, 32),))
        recode_(ShardList([result], places=[place]), [values.to(device)], step=(1 << 25) + 3, backend=backend)
        return decoded(result)

    assert_same([rounded(target.backend, target.device, 1 << 31)], [rounded("torch", "cpu", 1 << 31)])
    assert not rounded(target.backend, target.device, 5).equal(rounded("torch", "cpu", 6))


def test_a_skipped_call_leaves_encoded_state_alone(target):
    tensors = state(LOW_BIT, 70, target)
    before = list(map(decoded, tensors))
    skip = torch.tensor(True, device=target.device)
    adam(*([tensor] for tensor in tensors), step=1, lr=0.1, skip=skip, backend=target.backend)
    assert_same(map(decoded, tensors), before)


@pytest.mark.parametrize("forms", [("24 bits", "unsigned"), (torch.bfloat16,) * 2, (torch.float16,) * 2])
def test_changes_far_below_the_last_bit_add_up(target, forms):
    if target.backend == "triton" and target.device == "cpu":
        pytest.skip("a thousand steps are slow in the interpreter, whose bits are the other backends'")
    p, nu, other = (encoded(form, torch.ones(4096), target) for form in (*forms, forms[0]))
    zero, one = (torch.full((4096,), value, device=target.device) for value in (0.0, 1.0))
    rate, steps = 2.0 ** -(MANTISSA[forms[0]] + 6), 1000 if target.backend == "cpu" else 100
    for step in range(1, steps + 1):
        fk.sgd_([p], [one], None, step=step, lr=rate, backend=target.backend)
        fk.adam_([other], [zero], [zero], [nu], step=step, lr=0.0, backend=target.backend)
    assert (1 - decoded(p)).mean().item() == pytest.approx(steps * rate, rel=0.03)
    assert 1 - decoded(nu).mean().item() == pytest.approx(1 - 0.999**steps, rel=0.03)


CODES, SCALES = torch.zeros(40, dtype=torch.int8), torch.zeros(2, dtype=torch.int16)
BAD = {
    "values is torch.float32": lambda: Encoded(CODES.float(), SCALES),
    r"pass torch.int16 of shape \(2,\)": lambda: Encoded(CODES, SCALES[:1]),
    "start at a multiple of 32": lambda: Encoded(CODES, SCALES)[8:],
    "multiples of 32": lambda: Place(0, start=8),
    r"tensors\[1\] is encoded, but others": lambda: fk.TensorList([CODES.float(), Encoded(CODES, SCALES)]),
    "1 tensors, but 2 places": lambda: ShardList([CODES.float()], places=[Place(0)] * 2),
    r"dsts\[0\] is torch.int8": lambda: recode_([CODES], [CODES.float()]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()
