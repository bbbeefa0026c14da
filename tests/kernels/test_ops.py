"""Dispatch and argument checks."""

import copy
import doctest
import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fzero_kernels as fk
from fzero_kernels import lists, ops, twin


def ones(*sizes, **options):
    return [torch.ones(size, **options) for size in sizes]


def every_update(p, g, mu, nu, step):
    fk.adam_(p, g, mu, nu, step=step, lr=0.1)
    fk.sgd_(p, g, mu, step=step, lr=0.1, momentum=0.9)
    fk.lamb_(p, g, mu, nu, step=step, lr=0.1)
    return fk.sum_squares(p)


@pytest.mark.parametrize("module", [lists, ops])
def test_docstring_examples_run(module):
    result = doctest.testmod(module, extraglobs={"torch": torch})
    assert result.attempted and not result.failed


def test_cpu_tensors_and_parameters_take_the_compiled_path(monkeypatch):
    monkeypatch.delattr(twin, "run")
    p = ones(3, requires_grad=True)
    assert every_update([torch.nn.Parameter(p[0])], ones(3), ones(3), ones(3), 1) < 3


def test_float64_keeps_its_precision():
    torch.manual_seed(0)
    p, g = torch.randn(2, 50, dtype=torch.float64)
    want, mu, nu = p.clone(), torch.zeros_like(p), torch.zeros_like(p)
    want.grad, optimizer = g, torch.optim.AdamW([want], lr=0.1, weight_decay=0.1)
    for step in (1, 2, 3):
        optimizer.step()
        fk.adam_([p], [g], [mu], [nu], step=step, lr=0.1, weight_decay=0.1)
    fk.scale_into_(p, g, 0.1, add=True)
    torch.testing.assert_close(p, want + 0.1 * g, rtol=1e-14, atol=1e-14)


def test_meta_and_fake_tensors_run_without_reading_a_value():
    squares = every_update(*(ones(3, 0, device="meta") for _ in range(4)), torch.ones((), device="meta"))
    assert squares.shape == (2,) and squares.is_meta
    with FakeTensorMode():
        fk.scale_into_(*ones(3, 3), torch.ones(()), add=True)
        assert every_update(*(ones(3, 0) for _ in range(4)), torch.ones(())).shape == (2,)


def test_empty_lists_and_tensors_give_empty_sums_and_zeros():
    assert every_update([], [], [], [], 1).shape == (0,)
    assert every_update(*(ones(0, 0) for _ in range(4)), 1).tolist() == [0, 0]
    assert [value.item() for value in fk.norm([])] == [0, False]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copied_list_updates_its_own_tensors(duplicate):
    original = fk.TensorList(ones(3))
    fk.sum_squares(original)
    other = duplicate(original)
    fk.sgd_(other, ones(3), None, step=1, lr=1.0)
    assert (original[0].sum(), other[0].sum()) == (3, 0)


def freed():
    view = torch.ones(8)[4:7]
    view.untyped_storage().resize_(0)
    return view


BAD = {
    "grads has 2 tensors, but params has 1": lambda: {"grads": ones(3, 3)},
    r"mus\[0\] has 4 elements, but params\[0\] has 3": lambda: {"mus": ones(4)},
    r"copies\[0\] has 2 elements": lambda: {"copies": ones(2)},
    r"grads\[1\] is torch.float16": lambda: {"grads": ones(3) + ones(3, dtype=torch.float16)},
    r"grads\[0\] is torch.int64": lambda: {"grads": ones(3, dtype=torch.int64)},
    r"grads\[0\] is a NoneType": lambda: {"grads": [None]},
    r"grads\[0\] is not dense and contiguous": lambda: {"grads": [torch.ones(6)[::2]]},
    "grads is a single tensor": lambda: {"grads": torch.ones(3)},
    "grads is None": lambda: {"grads": None},
    "grads is on meta": lambda: {"grads": ones(3, device="meta")},
    "was freed": lambda: {"grads": [freed()]},
    r"lr is a tensor of shape \(2,\)": lambda: {"lr": torch.ones(2)},
    "lr is '0.1'": lambda: {"lr": "0.1"},
    "step is 0": lambda: {"step": 0},
    r"betas is \(0.9, 1.0\)": lambda: {"betas": (0.9, 1.0)},
    "backend is 'numpy'": lambda: {"backend": "numpy"},
    "backend 'cpu' cannot run": lambda: {"backend": "cpu", "copies": ones(3, dtype=torch.float64)},
}


@pytest.mark.parametrize("update", [fk.adam_, fk.lamb_])
@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_and_nothing_is_written(update, message):
    good = {
        "params": ones(3),
        "grads": [torch.zeros(3)],
        "mus": ones(3),
        "nus": ones(3),
        "step": 1,
        "lr": 0.1,
    }
    with pytest.raises(ValueError, match=message):
        update(**(good | BAD[message]()))
    assert all((good[name][0] == 1).all() for name in ("params", "mus", "nus"))


def test_the_other_functions_name_their_bad_input():
    with pytest.raises(ValueError, match=r"src\[0\] has 4 elements"):
        fk.scale_into_(*ones(3, 4), 1.0, add=True)
    with pytest.raises(ValueError, match="momenta is None"):
        fk.sgd_(ones(3), ones(3), None, step=1, lr=0.1, momentum=0.9)
    with pytest.raises(ValueError, match=r"ratios is a tensor of shape \(2,\)"):
        fk.lamb_apply_(ones(3), ones(3), ones(3), torch.ones(2), step=1, lr=0.1)
    with pytest.raises(ValueError, match=r"bounds is \(2, 1\)"):
        fk.trust_ratios(torch.ones(1, 2), (2, 1))


def test_a_zero_norm_gives_a_ratio_of_one_whatever_the_bounds():
    squares = torch.tensor([[0.0, 4], [4, 0], [0, 0], [1, 4], [100, 1]])
    assert fk.trust_ratios(squares, (2, 3)).tolist() == [1, 1, 1, 2, 3]
