"""A loop in two halves over a plain pytree, states as pytrees, and several models in one step."""

import optree
import torch
from torch.testing import assert_close

import fzero as fz

torch.manual_seed(0)
first, second = ({"w": torch.randn(5, 5), "b": torch.randn(5)} for _ in range(2))
x = torch.randn(8, 5)
mine = x.chunk(fz.world_size())[fz.rank()]


def layer(params, x):
    return torch.tanh(x @ params["w"] + params["b"])


def loss_fn(params, x):
    return (layer(params, x) - x).square().mean()


def distil(params, x, teacher):
    return (layer(params, x) - layer(teacher, x)).square().mean()


def stacked(both, x):
    return loss_fn(both[1], layer(both[0], x))


def descend(params, grads, lr):
    return {name: params[name] - lr * grads[name] for name in params}


for stage in range(4):
    tx = fz.chain(fz.sgd(0.1, momentum=0.9), fz.shard_optimizer(fz.zero(stage)))
    state = fz.init(tx, first)
    reference = {name: weight.clone().requires_grad_() for name, weight in first.items()}
    optimizer = torch.optim.SGD(reference.values(), lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.zero_grad()
        loss = loss_fn(reference, x)
        loss.backward()
        metrics, grads = fz.value_and_grad(tx, loss_fn)(state, mine)
        assert_close(metrics.loss, loss)
        assert_close(fz.unshard(state, grads), {name: weight.grad for name, weight in reference.items()})
        torch.nn.utils.clip_grad_value_(reference.values(), 0.02)
        optimizer.step()
        state, _ = fz.apply_gradients(tx, state, optree.tree_map(lambda g: g.clamp(-0.02, 0.02), grads))
    assert_close(fz.full_params(state), reference)
    momenta = {name: optimizer.state[weight]["momentum_buffer"] for name, weight in reference.items()}
    assert_close(fz.full_params(state, slot="momentum"), momenta)

    twin = optree.tree_map(torch.clone, state)
    halved = state.replace(params=optree.tree_map(lambda share: share / 2, state.params))
    assert_close(fz.full_params(halved), {name: weight / 2 for name, weight in reference.items()})
    edited = state.replace(params={"b": torch.ones(5)}, step=7)
    assert_close(fz.full_params(edited), {**reference, "b": torch.ones(5)})
    assert (int(edited.step), int(state.step)) == (7, 2)

    # A step consumes its state, unless it is told not to.
    kept, _ = fz.make_step(tx, loss_fn, donate=False)(state, mine)
    stepped, _ = fz.make_step(tx, loss_fn)(twin, mine)
    assert_close(fz.full_params(state), reference)
    assert_close(fz.full_params(kept), fz.full_params(stepped))
    try:
        fz.full_params(twin)
    except fz.FzeroError:
        pass
    else:
        raise AssertionError("a consumed state was read")

tx = fz.chain(fz.sgd(0.1), fz.shard_optimizer(fz.zero(3)))
teacher = fz.init(fz.shard_optimizer(fz.zero(3)), second)
student, _ = fz.make_step(tx, distil)(fz.init(tx, first), mine, teacher)
assert_close(fz.full_params(student), descend(first, torch.func.grad(distil)(first, x, second), 0.1))
assert_close(fz.full_params(teacher), second)

other_tx = fz.chain(fz.sgd(0.5), fz.shard_optimizer(fz.zero(1)))
step = fz.make_step((tx, other_tx), stacked)
states, metrics = step((fz.init(tx, first), fz.init(other_tx, second)), mine)
grads = torch.func.grad(stacked)((first, second), x)
assert_close(fz.full_params(states[0]), descend(first, grads[0], 0.1))
assert_close(fz.full_params(states[1]), descend(second, grads[1], 0.5))
assert_close([each.loss for each in metrics], [stacked((first, second), x)] * 2)
