import bz2
import codecs
import gzip
import lzma
import tracemalloc

import pytest
import torch

from polarmesh.train.model import GPT
from polarmesh.train.settings import PRESETS
from polarmesh.train.text import Text, Windows, read_text

WORDS = "naïve café\n日本語 🙂\n"


@pytest.mark.parametrize(
    "saved",
    [
        WORDS.encode(),
        WORDS.encode("utf-8-sig"),
        WORDS.replace("\n", "\r\n").encode(),
        WORDS.replace("\n", "\r").encode(),
        WORDS.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + WORDS.encode("utf-16-be"),
        WORDS.encode("utf-32"),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    assert read_text(tmp_path / "text").data == WORDS.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_converting_a_text_takes_no_more_memory_than_the_result(tmp_path, encoding):
    (tmp_path / "text").write_text(WORDS * 400_000, encoding, newline="\r\n")
    tracemalloc.start()
    try:
        data = read_text(tmp_path / "text").data
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert data == WORDS.encode() * 400_000
    assert peak < len(data) + 2**21


def test_other_encodings_pass_as_bytes(tmp_path):
    (tmp_path / "text").write_bytes(b"caf\xe9")
    assert read_text(tmp_path / "text").data == b"caf\xe9"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (gzip.compress(b"words"), "gzip archive; extract"),
        (bz2.compress(b"words"), "bzip2 archive; extract"),
        (lzma.compress(b"words"), "xz archive; extract"),
        (b"%PDF-1.7\n", "PDF document; extract"),
        ("words".encode("utf-16")[:-1], "UTF-16 but is not valid.*UTF-8"),
    ],
    ids=["gzip", "bzip2", "xz", "pdf", "cut utf-16"],
)
def test_what_is_not_text_is_refused(tmp_path, saved, message):
    (tmp_path / "text").write_bytes(saved)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")


def test_the_default_text_is_the_standard_library():
    data = read_text(None).data
    assert len(data) > 3_000_000
    assert b"class JSONDecoder" in data


@pytest.mark.parametrize("size", [50, 59, 256])
def test_training_covers_its_text_and_never_sees_the_held_out_tenth(size):
    windows = Windows(Text(None, bytes(range(size)), ""), context=4)
    batch, held_out = windows.batch(seed=0, step=1, size=5000), windows.validation()
    cut = size - size // 10
    assert batch.unique().tolist() == list(range(cut))
    assert (batch.diff() == 1).all()
    assert held_out.min() == cut
    assert held_out[:, 1:].unique().numel() == held_out[:, 1:].numel()


def test_batches_depend_on_seed_and_step_and_never_change():
    windows = Windows(Text(None, bytes(range(256)), ""), context=4)
    starts = [
        windows.batch(seed, step, 4)[:, 0].tolist() for seed, step in [(0, 1), (0, 2), (1, 1)]
    ]
    # Stored checkpoints rely on these draws.
    assert starts == [[81, 180, 116, 192], [219, 152, 89, 218], [70, 86, 127, 51]]


def test_the_model_cannot_see_ahead():
    model, tokens = GPT(layers=2, heads=2, width=16, context=8), torch.arange(8)[None]
    changed = tokens.clone()
    changed[0, 5] = 200
    moved = (model(tokens) - model(changed)).abs().amax(-1)[0] > 0
    assert moved.tolist() == [False] * 5 + [True] * 3


def test_presets_grow_to_gpt2_small():
    with torch.device("meta"):
        models = [GPT(p.layers, p.heads, p.width, p.context) for p in PRESETS.values()]
        assert all(model(torch.zeros(1, 8, dtype=torch.long)).shape[-1] == 256 for model in models)
    sizes = [sum(p.numel() for p in model.blocks.parameters() if p.ndim == 2) for model in models]
    assert sizes == sorted(sizes)
    assert sizes[-1] == 12 * 12 * 768**2
