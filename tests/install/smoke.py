"""For torchrun in a bare venv: Adam and LAMB, in memory and with both offloads, against plain torch."""

import importlib
import itertools
import pkgutil
import sys

import torch

import fzero as fz

NEED_HF = ("fzero.hf", "fzero._peft", "fzero._transformers", "fzero.nn.switches")
START = torch.linspace(-1, 2, 35).view(5, 7)
BATCHES = torch.randn(3, 2, 4, 5, generator=torch.Generator().manual_seed(0))  # step, rank, row


def loss_fn(params, x):
    return (x @ params["w"]).sin().mean()


def plain(trust):
    w, mu, nu = START, 0, 0
    for count, x in enumerate(BATCHES, 1):
        leaf = w.clone().requires_grad_()
        (grad,) = torch.autograd.grad(loss_fn({"w": leaf}, x), leaf)
        mu, nu = 0.9 * mu + 0.1 * grad, 0.999 * nu + 0.001 * grad**2
        update = mu / (1 - 0.9**count) / ((nu / (1 - 0.999**count)).sqrt() + 1e-6)
        w = w - 0.01 * update * (w.norm() / update.norm() if trust else 1)
    return w


def main():
    for optimizer, memory in itertools.product((fz.adam, fz.lamb), (None, fz.Host(), fz.Disk("."))):
        spec = fz.zero(3, offload_optimizer=memory, offload_params=memory)
        tx = fz.chain(optimizer(0.01, eps=1e-6), fz.shard_optimizer(spec, replicate_below=0))
        state, step = fz.init(tx, {"w": START}), fz.make_step(tx, loss_fn)
        for x in BATCHES:
            state, _ = step(state, x[fz.rank()])
        fz.save("run", state)
        whole = fz.full_params(fz.load("run", state))
        torch.testing.assert_close(whole["w"], plain(optimizer is fz.lamb), rtol=1e-6, atol=1e-6)
        print("matches", flush=True)
    # No module of the core may need more than the declared dependencies.
    for module in pkgutil.walk_packages(fz.__path__, "fzero."):
        if module.name != "fzero.__main__" and not module.name.startswith(NEED_HF):
            importlib.import_module(module.name)
    if not fz.__file__.startswith(sys.prefix):
        sys.exit(f"{fz.__file__} is not the installed copy")


if __name__ == "__main__":
    main()
