"""Files as people write them, and files that are wrong."""

import json
import time

import pytest
import torch

import fzero as fz

CLEAN = {
    "train_batch_size": 8,
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-7, "betas": [0.8, 0.9]}},
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 500000000},
}
EXPECTED = fz.chain(
    fz.mixed_precision(torch.bfloat16),
    fz.clip(0.5),
    fz.adamw(5e-7, (0.8, 0.9), weight_decay=0.0),
    fz.shard_optimizer(fz.zero(2), bucket_size=500_000_000),
)
HJSON = """\
// Größe: tuned by hand
{
  "train_batch_size": 8,  # the global size
  /* no comma below */
  gradient_clipping: .5
  'optimizer': {"type": "ADAMW", "params": {"lr": "5e-7", "betas": ["0.8", 0.9,],},},
  "scheduler": null,
  "bfloat16": {
    "enabled": True,
  },
  "fp16": {"enabled": "false"},
  "zero_optimization": {
    "stage": "2",
    "reduce_bucket_size": 5e8,
    "offload_optimizer": {"device": "None", "pin_memory": true},
    "offload_param": null,
  },
}
"""


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "ds_config.json"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return fz.from_deepspeed(path)

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_way_to_save_a_file_gives_the_same_chain(read, encoding, newline):
    for text in (HJSON, json.dumps(CLEAN, indent=2)):
        config = read(text.replace("\n", newline).encode(encoding))
        assert (config.tx, config.notes) == (EXPECTED, ())


def test_an_indent_of_no_break_spaces_is_an_indent(read):
    assert read(json.dumps(CLEAN, indent="\xa0 ")).tx == EXPECTED


def test_a_dict_is_read_like_a_file_and_left_alone():
    given = json.loads(json.dumps(CLEAN))
    assert fz.from_deepspeed(given).tx == EXPECTED
    assert given == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fp16": {"enabled": true, "enabled": false}}', r"fp16\.enabled is a duplicate key"),
        (
            '{"bf16": {"enabled": true}, "bfloat16": {"enabled": false}}',
            r"bfloat16\.enabled and bf16\.enabled",
        ),
        ('{\n"train_batch_size": BATCH,\n}', "train_batch_size is the unfilled placeholder 'BATCH'"),
        ('{"train_batch_size": "${BATCH}"}', "train_batch_size is the unfilled placeholder"),
        ('{\n"train_batch_size": $batch,\n}', "train_batch_size is the unfilled placeholder"),
        ('{"csv_monitor": {"enabled": true, "output_path": "${OUT}/logs"}}', "output_path is the unfilled"),
        ('{\n"train_batch_size": {{ batch }}\n}', "line 2, .*unfilled placeholder"),
        ('{"zero_optimization": {"stage": [1, 2]}}', r"zero_optimization\.stage is the list .*autotuning"),
        ('{"zero_optimization": {"stage": 4}}', r"stage must be a whole number from 0 to 3, not 4"),
        ('{"train_batch_size": 2.5}', "train_batch_size must be a whole number"),
        ('{"train_batch_size": true}', "train_batch_size must be a whole number"),
        ('{"gradient_clipping": "1,5"}', "gradient_clipping must be a number"),
        ('{\n"gradient_clipping": NaN\n}', "gradient_clipping must be a number"),
        ('{"gradient_clipping": 1e999}', "too large"),
        ('{"fp16": true}', "fp16 must be a block of keys"),
        ('{"fp16": {"enabled": "maybe"}}', r"fp16\.enabled must be true or false"),
        ('{"train_batch_size": 8', "ends before its braces close"),
        ('{"train_batch_size": 8}\n}', "line 2"),
        ('{"train_batch_size": 8 /* ', "never ends"),
        ("```json\n{}\n```", "line 2.*text outside the braces"),
        ("{\n\u201cfp16\u201d: {}\n}", "has curly quotes"),
        ("// nothing", "is empty"),
        ("[1, 2]", "expected keys and values"),
        ('{"a":' * 33 + "1" + "}" * 33, r"a(\.a){31} is nested over 32 deep"),
        ("[" * 500_000, "nested over 32 deep"),
        (" " * 2**20 + "{}", "over 1 MB"),
        (b"\xff\xfe{\x00\x00\xd8", "ends before its braces close"),
        (
            b'{"csv_monitor": {"enabled": true, "job_name": "caf\xe9"}}',
            "job_name holds .* save the file as UTF-8",
        ),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_wrong_file_gets_a_quick_error_that_names_the_place(read, text, message):
    start = time.process_time()
    with pytest.raises(fz.FzeroError, match=r"ds_config\.json: .*" + message):
        read(text)
    assert time.process_time() - start < 2


def test_one_error_lists_every_bad_value():
    with pytest.raises(fz.FzeroError, match=r"(?s)train_batch_size must.*steps_per_print must"):
        fz.from_deepspeed({"train_batch_size": "many", "steps_per_print": -1})


def test_what_is_not_a_config_is_named(tmp_path):
    cyclic = {}
    cyclic["again"] = cyclic
    cases = {
        "No such file": tmp_path / "absent",
        "directory": tmp_path,
        "pass a dict": "{}",
        "not 7": 7,
        "32 deep": cyclic,
    }
    for message, source in cases.items():
        with pytest.raises(fz.FzeroError, match=message):
            fz.from_deepspeed(source)


def test_thousands_of_unknown_keys_are_counted_not_listed():
    config = fz.from_deepspeed(CLEAN | {f"key_{i}": i for i in range(20_000)})
    assert len(config.notes) == 101 and "19900 more unknown keys" in config.notes[-1]
