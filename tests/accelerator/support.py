"""Training on a rank's accelerator, and the comparison with plain torch on the CPU."""

import contextlib
import math
import threading

import pytest
import torch

import fzero as fz
from tests import reference as ref
from tests.accelerator.simulator import record
from tests.offload.cases import spec, wide
from tests.offload.test_parity import OPTIMIZERS

TOLERANCE = 1e-5  # a GPU sums in another order than the CPU


def cases(quick, every):
    """Parameters for all of `every`. Those that are not in `quick` are slow."""
    every = list(every)
    assert all(case in every for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.slow] * (case not in quick)
        )
        for case in every
    ]


def device():
    return torch.device(torch.accelerator.current_accelerator().type, 0)


def fall_behind():
    """Lets the host run ahead of a real GPU, as it always does of the simulated one."""
    if device().type == "cuda":
        torch.cuda._sleep(10**7)


def start(tx, model, loss_of):
    """A state on the accelerator, and its step."""
    params, apply = fz.from_module(model)

    def loss_fn(params, batch):
        fall_behind()
        return loss_of(lambda *args: apply(params, *args), batch)

    state = fz.init(tx, params)
    assert state.device == device()
    return state, fz.make_step(tx, loss_fn)


def advance(state, step, batches):
    """The state, and each step's loss and norm. They are read last, so that the host runs steps ahead."""
    reports = []
    for batch in batches:
        state, metrics = step(state, batch)
        reports.append(metrics)
    return state, [(metrics.loss.item(), metrics.grad_norm.item()) for metrics in reports]


def train(tx, model, loss_of, batches):
    return advance(*start(tx, model, loss_of), batches)


def assert_same_run(run, expected):
    (state, history), (model, expected_history) = run, expected
    ref.assert_same_history(history, expected_history, TOLERANCE)
    ref.assert_same_weights(state, model, TOLERANCE)


def check_parity(placement, optimizer="adamw", folder=".", *, make_model=ref.mlp, **sharding):
    """Three clipped steps of two microbatches, with a unit for each leaf or two."""
    ours, theirs, options = OPTIMIZERS[optimizer]
    layout = fz.shard_optimizer(
        spec(placement, folder), **{"bucket_size": 80, "resident_bytes": 0} | sharding
    )
    tx = fz.chain(fz.accumulate(2), fz.clip(0.1), ours(**options), layout)
    batches = [ref.rows(step) for step in range(3)]
    run = train(tx, make_model(), ref.mse, map(ref.mine, batches))
    expected = ref.train_reference(
        make_model(), lambda m: theirs(m.parameters(), **options), ref.mse, batches, 0.1
    )
    assert min(norm for _, norm in expected[1]) > 0.1
    assert_same_run(run, expected)


def check_offload(placement, optimizer, folder):
    check_parity(placement, optimizer, folder, make_model=wide)


def check_refilled_batch():
    """The caller refills one pinned tensor for each step, while the device is steps behind."""
    tx, batch = fz.sgd(0.0), torch.zeros(4).pin_memory()

    def loss_fn(params, x):
        fall_behind()
        return params["w"] * x.mean()

    state, step = fz.init(tx, {"w": torch.ones(())}), fz.make_step(tx, loss_fn)
    _, history = advance(state, step, (batch.fill_(value) for value in range(4)))
    torch.testing.assert_close([loss for loss, _ in history], [0.0, 1.0, 2.0, 3.0])


def end_of_queue():
    return torch.accelerator.current_stream().record_event()


@contextlib.contextmanager
def stalled():
    """Holds up the simulated compute stream from here on, even if something waits for it."""
    released = threading.Event()
    torch.accelerator.current_stream().launch(released.wait)
    try:
        yield
    finally:
        released.set()


def stay_one_step_behind(ends):
    """Call it before each step: the simulated device then finishes all but the last step before."""
    ends.append(end_of_queue())
    if len(ends) > 1:
        ends[-2].finish()


def fading_sign():
    """A user's rule whose state is a Python number. Step n moves each weight by 0.1 / 2**n."""

    def update(grads, size, params):
        return {path: -size * grad.sign() for path, grad in grads.items()}, size / 2

    return fz.elementwise(lambda params: 0.1, update)


def scheduled(optimizer):
    lr = fz.schedules.cosine(0.01, 10)
    if optimizer == "muon":
        return fz.chain(fz.partition({"*.weight": fz.muon(lr), "*": fz.adamw(lr)}), fz.ema(0.9))
    if optimizer == "optim":
        noisy = fz.chain(fz.optim.add_noise(1e-4, 0.5), fz.optim.adafactor(lr, min_dim_size_to_factor=4))
        matrices = fz.optim.schedule_free(fz.optim.lookahead(noisy, 2, 0.5, reset_state=True), lr)
        return fz.partition({"*.weight": matrices, "*": fz.optim.lion(fz.Hyperparam("lr", 0.01))})
    return fading_sign() if optimizer == "rule" else getattr(fz, optimizer)(lr)


def check_no_syncs(stage, optimizer="adamw"):
    """With all four transforms, a schedule, a count and aux on the device, and a step that overflows."""
    tx = fz.chain(
        fz.mixed_precision(torch.float16, loss_scale=fz.DynamicScale(16, hysteresis=1)),
        fz.accumulate(2),
        fz.clip(1.0),
        scheduled(optimizer),
        fz.shard_optimizer(fz.zero(stage), bucket_size=80, resident_bytes=0),
    )

    def loss_of(forward, batch):
        count = batch["x"].isfinite().sum()
        merged = [fz.Aux([count, batch["x"]], how) for how in ("sum", "max", "min", "concat")]
        return fz.Loss(ref.mse(forward, batch) * count, count, {"count": count, "merged": merged})

    state, step = start(tx, ref.mlp(), loss_of)
    ends, syncs = [], []
    for factor in (1.0, 1.0, math.inf, 1.0):
        batch = ref.rows(0)
        batch["y"] *= factor
        stay_one_step_behind(ends)
        record.clear()
        state, _ = step(state, batch)
        syncs.append(list(record.syncs))
    assert not any(syncs[1:]), f"the host waited at {syncs}"
    assert (int(state.step), float(state.loss_scale)) == (3, 8)
