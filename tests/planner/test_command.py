import json

import pytest

from fzero.cli import main


def run(capsys, *arguments):
    assert main(["plan", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_the_table_says_which_stages_fit(capsys):
    out = run(capsys, "100M", "--world-size", 8, "--grad-dtype", "bf16", "--device-memory", "0.5GiB")
    rows = [line.split() for line in out.splitlines() if line.startswith("zero")]
    assert [(row[0], round(float(row[1]), 1 if row[2] == "GB" else 0), row[-1]) for row in rows] == [
        ("zero(0)", 1.6, "no"),
        ("zero(1)", 550, "no"),
        ("zero(2)", 375, "yes"),
        ("zero(3)", 200, "yes"),
    ]


def test_json_holds_bytes_and_each_offload(capsys):
    arguments = "1,572,864 --world-size 2 --stage 3 --offload host disk --disk-memory 1MB --json"
    rows = {row["spec"]: row for row in json.loads(run(capsys, *arguments.split()))}
    assert [name for name, row in rows.items() if not row["fits"]] == [
        "zero(3), optimizer on disk",
        "zero(3), all on disk",
    ]
    row = rows["zero(3), all on host"]
    assert row["state"]["params"] == {"device": 0, "host": 1_572_864, "disk": 0}
    assert row["sent_bytes"] == sum(each["calls"] * each["sent_bytes"] for each in row["collectives"]) > 0


def test_details_list_the_collectives(capsys):
    out = run(capsys, "1e4", "--world-size", 2, "--stage", 2, "--details")
    assert "reduce_scatter float32" in out and "fits" not in out


def test_a_hugging_face_config_gives_its_model_with_tied_weights_once(capsys, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    (row,) = json.loads(run(capsys, tmp_path, "--world-size", 8, "--stage", 3, "--json"))
    assert row["parameters"] == 124_439_808 and row["fits"] is None
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    assert main(["plan", str(tmp_path / "config.json"), "--world-size", "2"]) == 1
    assert "cannot build a model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("7X --world-size 2", "a count such as"),
        ("0 --world-size 2", "at least 1"),
        ("1k --world-size 0", "world_size"),
        ("1k --world-size 2 --device-memory 80", "with its unit"),
        ("1k --world-size 2 --rates h100", "--rates needs --tokens"),
        ("1k --world-size 2 --tokens 8 --trace x", "--trace needs --rates"),
        ("1k --world-size 2 --tokens 8 --rates link=9GB", "plain numbers"),
        ("1k --world-size 2 --tokens 8 --rates link=0", "the rate 'link'"),
        ("1k --world-size 2 --tokens 8 --rates a100 h100", "one preset"),
        ("1k --world-size 2 --recompute", "--recompute needs --tokens"),
        ("1k --world-size 2 --tokens 4096000000000000000", "fzero plan: tokens are those of one rank"),
        ("1k --world-size 6 --shard-size 4", "must divide"),
    ],
)
def test_bad_arguments_end_with_one_line(capsys, arguments, message):
    assert main(["plan", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_config_chooses_only_a_model_and_its_text_stays_text(capsys, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from fzero.planner.models import from_config

    calls, file = [], tmp_path / "config.json"
    monkeypatch.setattr(transformers, "not_a_model", calls.append, raising=False)
    small = {"model_type": "gpt2", "n_layer": 1, "attn_implementation": "flash_attention_2"}
    file.write_text(json.dumps(small | {"architectures": ["not_a_model"]}))
    with pytest.warns(UserWarning, match="has no model 'not_a_model'"):
        assert "transformer.h.0.mlp.c_fc.weight" in from_config(file) and not calls
    file.write_text(json.dumps({"model_type": "a\x1b[2J"}))
    assert main(["plan", str(file), "--world-size", "2"]) == 1
    assert capsys.readouterr().err.strip().isprintable()


def test_rates_add_a_simulated_step_and_a_trace(capsys, tmp_path):
    job = "10M --world-size 16 --shard-size 8 --stage 3 --tokens 1024 --rates a100"
    out = run(capsys, *job.split(), "--trace", tmp_path / "trace.json")
    (usual,), (slow,) = (
        json.loads(run(capsys, *job.split(), *more, "--json")) for more in ([], ["network=1e6"])
    )
    assert "Simulated" in out and f"{usual['timing']['tokens_per_second']:,.0f}" in out
    assert usual["timing"]["tokens_per_second"] == pytest.approx(16 * 1024 / usual["timing"]["step_seconds"])
    # Only the sum of one rank's shard crosses between the two nodes.
    assert slow["timing"]["stall_seconds"] == pytest.approx(4 * 10e6 / 8 / 1e6, rel=0.01)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events[0]["args"] == {"name": "zero(3)"} and "all_gather" in {each["name"] for each in events}
    tracks = {each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert {"tensors among ranks 0, 1, ..., 7", "tensors among ranks 0, 8"} <= tracks


def test_a_config_runs_its_own_model_on_the_tokens(capsys, tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 2, "vocab_size": 1024}
    sizes["max_position_embeddings"] = 8192
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **sizes}))
    job = "--world-size 8 --stage 3 --tokens 8192 --rates matmul=1e14 attention=1e14 --json"
    compute = json.loads(run(capsys, tmp_path, *job.split()))[0]["timing"]["compute"]
    matrices = 2 * (4 * 2048 * 2048 + 3 * 2048 * 4096) + 2048 * 1024
    assert compute["matmul"] == pytest.approx(6 * 8192 * matrices / 1e14, rel=0.01)
    assert compute["attention"] == pytest.approx(2 * 7 * 8192 * 4096 * 2048 / 1e14)


def test_recomputation_trades_activations_for_another_forward(capsys):
    job = "100M --world-size 8 --stage 3 --tokens 65536 --rates h100 --json"
    (kept,), (again,) = (json.loads(run(capsys, *job.split(), *more)) for more in ([], ["--recompute"]))
    assert again["peak_bytes"] < kept["peak_bytes"] / 3
    # Backward makes five products for the forward's two.
    ratio = again["timing"]["compute"]["attention"] / kept["timing"]["compute"]["attention"]
    assert ratio == pytest.approx((2 + 2 + 5) / (2 + 5))


def test_a_trace_that_cannot_be_written_does_not_cost_the_tables(capsys, tmp_path):
    job = "plan 1k --world-size 2 --stage 3 --tokens 8 --rates h100 --trace"
    assert main([*job.split(), str(tmp_path / "absent" / "trace.json")]) == 1
    out, err = capsys.readouterr()
    assert "tokens a second" in out and "cannot write the trace" in err


def test_adamw_in_7_bytes_can_be_planned(capsys):
    options = "plan 1B --world-size 8 --stage 3 --grad-dtype bf16 --moment-dtype int8 --master-bits 24"
    assert main([*options.split(), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["state_bytes"] == pytest.approx(7.125e9 / 8, rel=1e-3)
    assert main([*options.split(), "--dtype", "fp32"]) == 1 and "master_bits=24" in capsys.readouterr().err
