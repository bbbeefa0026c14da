"""The search for meshes, against rehearsals of the whole model under the layouts that it prints."""

import json

import pytest
import torch

import fzero as fz
from fzero import hf
from fzero.cli import main
from fzero.planner.depth import shallow_copies
from fzero.planner.meshes import Job, Search
from fzero.planner.models import Workload, text_loss, text_module
from fzero.planner.rates import read_rates

SIZES = {"hidden_size": 1024, "vocab_size": 4096, "num_attention_heads": 4, "num_key_value_heads": 2}
MIXTURE = SIZES | {"model_type": "qwen3_moe", "num_experts": 12, "moe_intermediate_size": 2048}
MIXTURE |= {"num_experts_per_tok": 2, "num_hidden_layers": 8}
DENSE = SIZES | {"model_type": "llama", "intermediate_size": 4096, "num_hidden_layers": 1}
TX = fz.chain(fz.mixed_precision(torch.bfloat16), fz.adamw(1e-3))


@pytest.fixture
def config(tmp_path):
    def write(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return tmp_path

    return write


def ranked(capsys, folder, options):
    assert main(["plan", str(folder), *options.split()]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_the_printed_layout_gives_the_printed_figures_at_full_depth(capsys, config):
    folder = config(MIXTURE)
    options = "--world-size 4 --stage 3 --tokens 256 --recompute --rates network=1e10 node_size=1"
    (row,) = json.loads(ranked(capsys, folder, f"{options} --meshes 1 --json"))
    assert row["mesh"] == {"data": 1, "experts": 4}  # the experts are large beside their tokens
    module = text_module(folder, Workload(256, recompute=True))[0]
    params, apply = fz.from_module(module)
    exec(row["code"], names := {"fz": fz, "hf": hf, "apply": apply})
    whole = fz.plan(
        fz.chain(TX, names["layout"]),
        params,
        world_size=4,
        loss_fn=text_loss(module, names["apply"]),
        batch=torch.empty(row["sequences"], 256, dtype=torch.int64, device="meta"),
        rates={"network": 1e10, "node_size": 1},
    )
    assert row["state_bytes"] == whole.state_bytes
    figures = row["peak"]["device"], row["sent_bytes"], row["step_seconds"]
    assert figures == pytest.approx((whole.peak_bytes, whole.sent_bytes, whole.timing.step_seconds), rel=0.02)


def search(folder, world_size, work, stages, limit=None):
    rates = read_rates({"node_size": 2})
    job = Job(TX, [fz.zero(x) for x in stages], world_size, work, rates, {"device": limit})
    return Search(text_module(folder, work)[0], job, hf.parallelize)


def test_sizes_divide_the_experts_the_heads_the_cluster_and_the_tokens(config):
    found = search(config(MIXTURE), 24, Workload(128, 256), [3])
    every = found.candidates()
    assert {x.experts for x in every} == {1, 2, 3, 4, 6, 12}
    assert {x.tensor for x in every} == {1, 2} and {x.sequence for x in every} == {1, 2, 4}
    assert all(24 % x.ranks == 0 and x.tensor * x.sequence > 1 for x in every)
    assert found.predict(next(x for x in every if (x.tensor, x.sequence) == (2, 4))) is None  # of four heads


@pytest.mark.slow
def test_the_search_finds_the_fastest_of_all_that_fit(config):
    found = search(config(MIXTURE | {"num_hidden_layers": 2}), 8, Workload(512, 512), [1, 2, 3], limit=7e8)
    best = found.best(3)
    every = [x for x in map(found.predict, found.candidates()) if x and x.fits]
    assert 3 < len(every) < len(found.candidates())
    assert [x.step_seconds for x in best] == sorted(x.step_seconds for x in every)[:3]


def test_a_long_sequence_needs_ranks_that_share_it(capsys, config):
    options = "--world-size 2 --stage 3 --tokens 512 --sequence-length 1024 --meshes --device-memory 1GB"
    out = ranked(capsys, config(DENSE), options)
    assert "Times are predictions" in out and "1,024 tokens a step" in out and out.count("layout = ") == 2
    assert 'hf.parallelize(apply, tensor="tensor")' in out and 'mesh={"data": 1, "sequence": 2}' in out


def test_the_tiled_loss_lets_a_long_sequence_fit(capsys, config):
    folder = config(DENSE | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 2**17})
    options = "--world-size 1 --stage 3 --tokens 8192 --sequence-length 8192 --meshes --device-memory 4GB"
    assert main(["plan", str(folder), *options.split()]) == 1 and "--tiled-loss" in capsys.readouterr().err
    (row,) = json.loads(ranked(capsys, folder, f"{options} --tiled-loss --json"))
    assert "hf.parallelize(apply, tiled_loss=True)" in row["code"]
    assert 2 < row["peak"]["device"] / (1024 * 2**17 * 4) < 5  # a few tiles of logits, in fp32


def test_layers_of_several_kinds_keep_their_pattern(config):
    fields = MIXTURE | {"num_hidden_layers": 31, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
    module = text_module(config(fields), Workload(8))[0]
    copies = shallow_copies(module)
    assert [len(each.model.layers) for each, _ in copies] == [5, 7]
    assert sum(factor * each.num_parameters() for each, factor in copies) == module.num_parameters()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--meshes", "--meshes needs --tokens"),
        ("--tiled-loss --tokens 8", "--tiled-loss needs --meshes"),
        ("--meshes 0 --tokens 8", "--meshes must be"),
        ("--meshes --tokens 8 --shard-size 2", "does not take --shard-size"),
        ("--meshes --tokens 8 --sequence-length 64", "no mesh makes whole sequences of 64"),
        ("--meshes --tokens 8 --device-memory 1MB", "no mesh fits"),
    ],
)
def test_what_cannot_be_ranked_ends_with_one_line(capsys, config, options, message):
    assert main(["plan", str(config(DENSE)), "--world-size", "2", *options.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_count_has_no_meshes(capsys):
    assert main(["plan", "7B", "--world-size", "2", "--tokens", "8", "--meshes"]) == 1
    assert "config.json" in capsys.readouterr().err
