"""Every architecture that runs at a tiny size, and three models from the hub, against transformers itself."""

import collections
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import fzero as fz
from fzero import hf
from tests.hf.architectures import architectures, candidate_inputs, loss_of, tiny, working_batches
from tests.hf.models import assert_holds, assert_same_folders, on_first_rank
from tests.support import chain

pytestmark = pytest.mark.slow
PAGE = Path(__file__).parents[2] / "docs" / "hugging-face.md"


def step_in_pytorch(model, batches):
    model.zero_grad()
    loss = sum(loss_of(model, batch) for batch in batches) / len(batches)
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                weight.sub_(weight.grad, alpha=0.1)
    return loss.detach()


def reference(model_class, kind, folder):
    """All that transformers does alone. Returns the batches of both ranks, and the loss."""
    tiny(model_class).save_pretrained(folder / "source")
    model = model_class.from_pretrained(folder / "source")
    batches = working_batches(model, kind)
    loss = step_in_pytorch(model, batches)
    model.save_pretrained(folder / "theirs")
    return batches, loss


def compare(source, model_class, batches, loss, folder):
    tx, model = chain(3, fz.sgd(0.1), replicate_below=0), model_class.from_pretrained(source)
    params, apply = hf.from_pretrained(source, model_class)
    state = fz.init(tx, params, device="cpu")
    assert_holds(state, model)
    with torch.device("meta"):
        empty = model_class(model.config)
    assert_holds(fz.init(tx, fz.from_module(empty)[0], device="cpu", weights=source), model)
    step = fz.make_step(tx, lambda p, batch: loss_of(apply.bind(p, training=False), batch))
    state, metrics = step(state, batches[fz.rank()])
    torch.testing.assert_close(metrics.loss.float(), loss)
    hf.save_pretrained(folder / "ours", state, apply)
    assert_same_folders(folder / "ours", folder / "theirs")


def check_architecture(name, folder):
    """Returns its kind, or why transformers does not run it at this size."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (kind, class_name), made = architectures()[name], [None]
    if fz.rank() == 0:
        try:
            made = [reference(getattr(transformers, class_name), kind, folder)]
        except Exception as error:
            made = [f"skipped: {error!r:.200}"]
    dist.broadcast_object_list(made)
    if isinstance(made[0], str):
        return made[0]
    compare(folder / "source", getattr(transformers, class_name), *made[0], folder)
    has_experts = any("expert" in key for key in load_file(folder / "source" / "model.safetensors"))
    return "experts" if has_experts else kind


@pytest.fixture(scope="module")
def outcomes():
    return collections.Counter()


@pytest.mark.parametrize("name", sorted(architectures()))
def test_an_architecture_loads_steps_and_saves_as_in_transformers(
    ranks, name, tmp_path, outcomes, record_property
):
    try:
        outcome = ranks(2, check_architecture, name, tmp_path)[0]
    except AssertionError as error:
        outcomes["failed"] += 1
        is_silent = re.search(r"^AssertionError", str(error), re.MULTILINE)
        if is_silent or f"`{name}`" not in PAGE.read_text():
            raise
        pytest.xfail("it raises, and the docs list it")
    outcomes[outcome.partition(":")[0]] += 1
    if outcome.startswith("skipped"):
        pytest.skip(outcome)
    record_property("kind", outcome)


def test_a_hundred_architectures_of_all_kinds_pass_and_few_fail(outcomes):
    if outcomes.total() < len(architectures()):
        pytest.skip("only a part of the sweep has run")
    passed = [outcomes[kind] for kind in ("text", "experts", "vision", "speech", "multimodal")]
    assert all(passed) and sum(passed) >= max(100, 19 * outcomes["failed"]), outcomes


def check_hub_model(name, class_name, kind, folder):
    from huggingface_hub import snapshot_download

    on_first_rank(lambda: snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
    source = snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    model_class = getattr(transformers, class_name)
    model = model_class.from_pretrained(name)
    # Whisper takes its second candidate, which is a spectrogram.
    batches = [
        next(itertools.islice(candidate_inputs(model, kind, rank), kind == "speech", None)) for rank in (0, 1)
    ]
    loss = step_in_pytorch(model, batches)
    on_first_rank(lambda: model.save_pretrained(folder / "theirs"))
    compare(source, model_class, batches, loss, folder)


@pytest.mark.parametrize(
    ("name", "class_name", "kind"),
    [
        ("google/flan-t5-small", "T5ForConditionalGeneration", "text"),
        ("facebook/dinov2-small", "Dinov2Model", "vision"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration", "speech"),
    ],
)
def test_hub_models_load_step_and_save_as_in_transformers(ranks, name, class_name, kind, tmp_path):
    ranks(2, check_hub_model, name, class_name, kind, tmp_path, timeout=280)
