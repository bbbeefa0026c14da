import math
import re
import signal
import sys

import optree
import pytest
import torch
import torch.nn.functional as F

import fzero as fz
from tests.examples.running import EXAMPLES, descend, everyones, run
from tests.faults.support import STANDALONE, TORCHRUN, launch
from tests.reference import assert_same_bits


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(" ".join(f"{n} times {n} is {n * n}." for n in range(60)))
    return path


def next_byte_loss(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def test_the_table_lists_every_example():
    listed = re.findall(r"^\| \[(\S+)\]", (EXAMPLES / "README.md").read_text(), re.MULTILINE)
    assert sorted([*listed, "byte_lm.py"]) == sorted(path.name for path in EXAMPLES.glob("*.py"))


@pytest.mark.parametrize(
    ("name", "package"),
    re.findall(
        r"^\| \[(\S+)\].*\| (matplotlib|transformers)", (EXAMPLES / "README.md").read_text(), re.MULTILINE
    ),
)
def test_a_missing_package_gives_the_install_command(monkeypatch, name, package):
    for module in (package, "matplotlib.figure", "huggingface_hub"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SystemExit, match=f"pip install {package}"):
        run(name)


def check_quickstart(text):
    example = run("quickstart.py", "--text", text, "--steps", 8)
    assert example.losses[0] > 5 and example.losses[-1] < 3
    assert 100 < len(example.sample) <= 208
    assert ("0 times " in example.output) == (fz.rank() == 0)


def test_the_quickstart_learns_and_samples(ranks, text):
    ranks(2, check_quickstart, text)


def check_plain_function():
    example = run("plain_function.py", "--epochs", 2, "--images", 330)  # the last batch is short
    params = optree.tree_map(lambda weight: weight.clone().requires_grad_(), example.params)
    optimizer, expected = torch.optim.AdamW(optree.tree_leaves(params), 1e-2), []
    for parts in everyones(example.batches):
        images, labels = map(torch.cat, zip(*parts, strict=True))
        expected.append(descend([optimizer], F.cross_entropy(example.mixer(params, images), labels), clip=1))
    assert len(expected) == 12 and example.losses == pytest.approx(expected, rel=1e-4)
    assert example.score > 3 / 16


def test_the_plain_function_learns_as_in_one_process(ranks):
    ranks(2, check_plain_function)


def check_gan():
    example = run("gan.py", "--steps", 10)
    generator, critic, expected = example.generator, example.critic, []  # fzero left them untouched
    g_adam = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    c_adam = torch.optim.Adam(critic.parameters(), 1e-2, betas=(0.5, 0.999))
    for parts in everyones(example.batches[::2]):
        real, noise = (torch.cat([part[key] for part in parts]) for key in ("real", "noise"))
        fake = generator(noise)
        loss = -(F.logsigmoid(critic(real)) + F.logsigmoid(-critic(fake.detach()))).mean()
        expected += [descend([c_adam], loss), descend([g_adam], -F.logsigmoid(critic(fake)).mean())]
    assert len(expected) == 20 and example.losses == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(fz.full_params(example.g_state), dict(generator.state_dict()))
    torch.testing.assert_close(fz.full_params(example.c_state), dict(critic.state_dict()))


def test_the_gan_follows_two_torch_optimizers(ranks):
    ranks(2, check_gan)


def check_custom_rule(text):
    example = run("custom_rule.py", "--text", text, "--steps", 4)
    weights = list(example.model.parameters())
    optimizers = [
        torch.optim.Adafactor([weight for weight in weights if weight.ndim == 2], lr=0.05),
        torch.optim.SGD([weight for weight in weights if weight.ndim == 1], lr=0.1),
    ]
    expected = [
        descend(optimizers, next_byte_loss(example.model, torch.cat(parts)), clip=1)
        for parts in everyones(example.batches)
    ]
    assert example.losses == pytest.approx(expected, rel=1e-5) and expected[-1] < expected[0]
    torch.testing.assert_close(fz.full_params(example.state), dict(example.model.state_dict()))


def test_the_custom_rule_is_torchs_adafactor(ranks, text):
    ranks(2, check_custom_rule, text)


def check_bert(text):
    example = run("bert_from_ort.py", "--text", text, "--steps", 12, "--length", 16, "--width", 16)
    state, path = example.state, "bert.embeddings.word_embeddings.weight"
    assert example.losses[0] == pytest.approx(math.log(257), abs=0.1)
    assert example.losses[-1] < example.losses[0] - 0.3
    assert fz.evaluate(lambda params: params[path].dtype, state) == torch.float16
    assert (int(state.step), float(state.loss_scale)) == (12, 2**12)
    assert "fz.lamb(" in example.config.code and "fz.zero(1)" in example.config.code
    held = sum(slots["mu"].numel() for slots in state.opt_state.values())
    return held, example.model.num_parameters()


def test_bert_learns_in_fp16_with_sharded_moments(ranks, text):
    (first, total), (second, _) = ranks(2, check_bert, text)
    assert first + second == total and min(first, second) > total / 3


def pretrain(text, out, interrupt_after=None):
    sizes = ["--steps", 6, "--every", 2, "--batch", 32, "--context", 8]  # an epoch ends at step 5
    example = run("pretrain_gpt.py", "--text", text, "--out", out, *sizes, interrupt_after=interrupt_after)
    if interrupt_after:
        return None
    model = example.ByteLM(context=8)
    model.load_state_dict(weights := fz.full_params(example.state))
    held_out = next_byte_loss(model, example.rows[example.cut :]).item()
    assert example.history[-1] == [6, example.losses[-1], pytest.approx(held_out, rel=1e-5)]
    return example.losses, example.history, weights


def test_pretraining_validates_logs_plots_and_resumes(ranks, text, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = tmp_path / "whole"
    (losses, history, weights), _ = ranks(2, pretrain, text, out)
    assert [step for step, _, _ in history] == [2, 4, 6] and history[-1][2] < history[0][2]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    for tag, expected in [
        ("Train/Samples/train_loss", losses),
        ("validation_loss", [loss for _, _, loss in history]),
    ]:
        events = EventAccumulator(str(out / "logs")).Reload().Scalars(tag)
        assert [event.value for event in events] == pytest.approx(expected)

    for name in ("same", "alone"):
        ranks(2, pretrain, text, tmp_path / name, interrupt_after=3)
    resumed, _ = ranks(2, pretrain, text, tmp_path / "same")
    assert resumed[:2] == (losses[2:], history)
    assert_same_bits(resumed[2], weights)
    (alone,) = ranks(1, pretrain, text, tmp_path / "alone")
    assert alone[0] == pytest.approx(losses[2:], rel=1e-4)


def pretrain_unbroken(*arguments):
    run("pretrain_gpt.py", *arguments)


@pytest.mark.slow
def test_torchrun_restarts_preempted_pretraining_which_ends_as_if_unbroken(ranks, text, tmp_path):
    arguments = ["--text", text, "--steps", 200, "--every", 20, "--batch", 8, "--context", 8, "--out"]
    torchrun = [*TORCHRUN, *STANDALONE, "--nproc-per-node=2"]
    script = EXAMPLES / "pretrain_gpt.py"
    with launch(*torchrun, "--max-restarts=1", script, *arguments, tmp_path / "broken") as job:
        job.reaches(lambda: "step 20:" in job.output)
        next(each for each in job.alive() if each.environ().get("RANK") == "1").send_signal(signal.SIGTERM)
        assert job.finish() == 0, job.output
        assert "preempted at step" in job.output
    ranks(2, pretrain_unbroken, *arguments, tmp_path / "whole")
    broken, whole = (fz.aggregate(tmp_path / name / "checkpoints") for name in ("broken", "whole"))
    assert broken.step == 200 and broken.extra == whole.extra
    assert_same_bits(broken.weights(), whole.weights())
    assert (tmp_path / "broken" / "loss.png").exists()


def check_contrastive():
    example = run("contrastive.py", "--pairs", 130, "--epochs", 2)  # in the last batch, one rank has no row
    model = example.Towers()
    model.load_state_dict({name: getattr(x, "value", x) for name, x in example.params.items()})
    optimizer, expected = torch.optim.AdamW(model.parameters(), 3e-3), []
    for parts in everyones(example.batches):
        image, text = model(*(torch.cat(column) for column in zip(*parts, strict=True)))
        logits, labels = image @ text.T, torch.arange(len(image))
        loss = (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2
        expected.append(descend([optimizer], loss, clip=1.0))
    assert example.losses == pytest.approx(expected, abs=1e-4) and example.losses[3] < example.losses[0]


def test_the_contrastive_example_follows_one_process_on_the_global_batch(ranks):
    ranks(3, check_contrastive)
