"""What crosses between the nodes of a hybrid mesh."""

import fzero as fz


def all_reduces(microbatches):
    layout = fz.shard_optimizer(fz.zero(3, axis="gpu"), mesh={"node": 2, "gpu": 8})
    forecast = fz.plan(fz.chain(fz.accumulate(microbatches), fz.sgd(0.1), layout), 1e8, world_size=16)
    return [row for row in forecast.collectives if "all_reduce" in str(row)]


def test_each_shard_crosses_once_however_many_microbatches_there_are():
    assert all_reduces(3) == all_reduces(1) != []
