"""examples/sft.py, against the same file with the plain SFTTrainer, and the README's trainer."""

import contextlib
import json
import re
from unittest import mock

import pytest

import fzero as fz
from fzero import hf
from tests.examples.running import EXAMPLES, run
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


def check_readme(folder):
    block = re.search(r"```py\n(.*?)```", (EXAMPLES.parent / "README.md").read_text("utf-8"), re.DOTALL)[1]
    code = block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", runs.saved(folder))
    with contextlib.chdir(folder):
        exec(code.replace("Hello, world.", "a b c"), {})
    assert fz.aggregate(folder / "out/checkpoint-3/fzero").step == 3


@pytest.mark.slow
def test_the_readmes_trainer_runs(ranks, tmp_path):
    ranks(2, runs.launched, check_readme, tmp_path)
