"""examples/sft.py, against the same file with the plain SFTTrainer."""

import json
from unittest import mock

import pytest

from fzero import hf
from tests.examples.running import run
from tests.hf import models
from tests.hf.trainer import runs

pytest.importorskip("trl")
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"


def check_example(folder, options):
    source, tokenizer = runs.saved(folder), runs.tokenizer()
    tokenizer.chat_template = TEMPLATE
    lines = (json.dumps({"messages": [{"role": "user", "content": runs.text(n)}]}) for n in range(12))
    models.on_first_rank(lambda: tokenizer.save_pretrained(source))
    models.on_first_rank(lambda: (folder / "data.jsonl").write_text("\n".join(lines)))
    options = ["--model", source, "--data", folder / "data.jsonl", "--steps", 3, *options]
    with mock.patch("datasets.config.HF_DATASETS_CACHE", folder / "cache"):
        ours = run("sft.py", *options, "--out", folder / "ours")
        with mock.patch.object(hf, "sharded", lambda kind, layout: kind):
            theirs = run("sft.py", *options, "--out", folder / "theirs")
    runs.assert_same_logs(runs.logs(ours.trainer), runs.logs(theirs.trainer))
    assert ours.answer.tolist() == theirs.answer.tolist()
    assert list((folder / "ours").glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--lora"]])
def test_the_example_follows_the_plain_trainer(ranks, tmp_path, options):
    ranks(2, runs.launched, check_example, tmp_path, options)
