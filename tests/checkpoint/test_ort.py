import datetime

import pytest
import torch

import fzero as fz
from tests.checkpoint import ort_files
from tests.checkpoint.ort_files import SHAPES, UPDATES, whole_state, write_flat

FORMS = ["flat", "nested"]


def write(form, *args, **kwargs):
    if form == "nested":
        pytest.importorskip("h5py")
    getattr(ort_files, f"write_{form}")(*args, **kwargs)


def assert_whole(checkpoint):
    state, moments = whole_state(), checkpoint.moments()
    torch.testing.assert_close(checkpoint.weights(), state["param"], rtol=0, atol=0)
    for slot in ("mu", "nu"):
        torch.testing.assert_close({p: moments[p][slot] for p in moments}, state[slot], rtol=0, atol=0)
    assert checkpoint.step == UPDATES


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("world", [1, 2, 3, 12])
@pytest.mark.parametrize("form", FORMS)
def test_slices_join_into_the_whole_state(tmp_path, form, world, mixed, optimizer):
    write(form, tmp_path, world, mixed, optimizer)
    checkpoint = fz.aggregate(tmp_path)
    assert_whole(checkpoint)
    assert checkpoint.optimizers == dict.fromkeys(SHAPES, optimizer)
    assert checkpoint.extra == {"epoch": 2}


@pytest.mark.parametrize("form", FORMS)
def test_partitions_name_ranks_rather_than_view_numbers(tmp_path, form):
    write(form, tmp_path, 3, True, "lamb")
    sliced = fz.aggregate(tmp_path).partitions()["fc2.weight"]["mu"]
    assert sliced.shape == (5, 13)
    assert [(piece.rank, piece.start, piece.stop) for piece in sliced.pieces] == [(1, 0, 24), (2, 24, 65)]


def test_older_spellings_are_read(tmp_path):
    write("nested", tmp_path, 2, True, "lamb", weights="fp32", step="step")
    assert_whole(fz.aggregate(tmp_path))


@pytest.mark.parametrize("form", FORMS)
def test_a_run_continues_from_ort_files(tmp_path, form):
    write(form, tmp_path, 3, True, "adam")
    state = whole_state()
    params = {path: torch.zeros(shape) for path, shape in SHAPES.items()}
    tx = fz.adam(0.01)
    loaded = fz.load(tmp_path, fz.init(tx, {**params, "norm.scale": fz.Frozen(torch.zeros(3))}))
    loaded, _ = fz.make_step(tx, lambda p, _: sum(p[path].square().sum() for path in SHAPES))(loaded, None)

    weights = {path: state["param"][path].requires_grad_() for path in SHAPES}
    reference = torch.optim.Adam(weights.values(), 0.01)
    for path, weight in weights.items():
        weight.grad = 2 * weight.detach()
        moments = {"exp_avg": state["mu"][path], "exp_avg_sq": state["nu"][path]}
        reference.state[weight] = {"step": torch.tensor(float(UPDATES)), **moments}
    reference.step()
    torch.testing.assert_close(fz.full_params(loaded), state["param"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_missing_rank_is_reported(tmp_path, form):
    write(form, tmp_path, 3, True, "adam")
    sorted(tmp_path.iterdir())[1].unlink()
    with pytest.raises(fz.FzeroError, match=r"each of 3 ranks.*\[0, 2\]"):
        fz.aggregate(tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file_is_named(tmp_path, form):
    write(form, tmp_path, 2, True, "adam")
    victim = sorted(tmp_path.iterdir())[1]
    victim.write_bytes(victim.read_bytes()[:-200])
    with pytest.raises(fz.FzeroError, match=victim.name):
        fz.aggregate(tmp_path)


def test_copies_of_an_unsliced_weight_must_agree(tmp_path):
    write_flat(tmp_path, 2, False, "adam")
    victim = tmp_path / "ORT_checkpoint.ZeRO.1.1.ort.pt"
    contents = torch.load(victim)
    contents["model"]["fc1.bias"][3] += 1
    torch.save(contents, victim)
    with pytest.raises(fz.FzeroError, match=rf"'fc1.bias' differs.*{victim.name}"):
        fz.aggregate(tmp_path).weights()


def test_options_must_agree(tmp_path):
    h5py = pytest.importorskip("h5py")
    write("nested", tmp_path, 2, True, "adam")
    with h5py.File(tmp_path / "checkpoint_1.ortcp", "r+") as file:
        file["trainer_options/mixed_precision"][()] = False
    with pytest.raises(fz.FzeroError, match=r"checkpoint_1.ortcp was saved with.*'mixed_precision': False"):
        fz.aggregate(tmp_path)


def test_objects_in_the_user_dict_are_not_unpickled(tmp_path):
    write("nested", tmp_path, 1, False, "adam", user={"when": datetime.date(2020, 1, 1)})
    with pytest.warns(UserWarning, match="datetime.date"):
        checkpoint = fz.aggregate(tmp_path)
    assert checkpoint.extra is None
    assert_whole(checkpoint)
