import pytest
import torch
from safetensors.torch import load_file

from fzero.checkpoint import files
from fzero.errors import FzeroError

BLOCK = files.BLOCK_BYTES // 4  # In fp32 elements.


def test_the_safetensors_library_reads_every_dtype_and_shape(tmp_path):
    tensors = {name: torch.arange(6).view(2, 3).to(dtype) for name, dtype in files.DTYPES.items()}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3), "größe": torch.ones(1).half()}
    streams = [
        files.Stream(name, t.shape, t.dtype, [t.flatten()] * bool(t.numel())) for name, t in tensors.items()
    ]
    files.write(tmp_path / "f", streams)
    loaded = load_file(tmp_path / "f")
    loaded["C128"] = torch.view_as_complex(loaded["C128"])
    assert {name: (t.dtype, t.shape, t.tolist()) for name, t in loaded.items()} == {
        name: (t.dtype, t.shape, t.tolist()) for name, t in tensors.items()
    }


@pytest.fixture
def stored(tmp_path):
    """Three and a half blocks in a file, and a function that reads a range of them."""
    values = torch.arange(7 * BLOCK // 2, dtype=torch.float32)
    path = tmp_path / "f"
    record, places = files.write(
        path, [files.Stream("w", values.shape, values.dtype, values.split(2 * BLOCK))]
    )
    extent = files.Extent("w", values.dtype, values.shape, **places["w"])
    file = files.CheckedFile(path, record, files.BLOCK_BYTES)
    return values, path, lambda start, stop: file.read("w", extent, start, stop)


def test_any_range_reads_back(stored):
    values, _, read = stored
    edges = [0, 1, BLOCK - 1, BLOCK, BLOCK + 1, 3 * BLOCK, len(values) - 1, len(values)]
    for start, stop in [(a, b) for a in edges for b in edges if a < b]:
        assert torch.equal(read(start, stop), values[start:stop])


def test_a_read_checks_its_own_blocks_and_no_others(stored):
    values, path, read = stored
    data = bytearray(path.read_bytes())
    data[-2 * files.BLOCK_BYTES] ^= 1  # In the second block.
    path.write_bytes(data)
    assert torch.equal(read(0, BLOCK), values[:BLOCK])
    assert torch.equal(read(2 * BLOCK, len(values)), values[2 * BLOCK :])
    with pytest.raises(FzeroError, match=f"{path} is damaged: w does not match"):
        read(BLOCK, BLOCK + 1)
