import dataclasses
import errno
import os
import zipfile
from pathlib import Path

import pytest
import torch

from polarmesh.train import checkpoint
from polarmesh.train.settings import Request

STATE = checkpoint.Checkpoint(
    settings=Request().new_settings(),
    text_path=None,
    text_sha256="0" * 64,
    step=3,
    steps=5,
    first_loss=5.5,
    final_loss=4.0,
    first_validation_loss=5.6,
    model={"weight": torch.tensor([1.5])},
    optimizer={},
)


@pytest.fixture
def path(tmp_path):
    checkpoint.save(STATE, tmp_path / "checkpoint.pt")
    return tmp_path / "checkpoint.pt"


def test_it_is_an_ordinary_torch_file(path):
    assert checkpoint.load(path)[0] == STATE
    contents = torch.load(path, weights_only=True)
    assert (contents["format"], contents["version"]) == ("polarmesh.train", checkpoint.VERSION)
    assert contents["model"]["weight"].item() == 1.5
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_every_setting_is_kept(path):
    settings = {"rule": "adamw", "cautious_decay": True, "state_bits": 8, "shard_state": True}
    settings |= {"max_grad_norm": 2.0, "qk_clip": 50.0, "optimizer": "adamw"}
    for name, value in settings.items():
        state = dataclasses.replace(STATE, settings=Request(**{name: value}).new_settings())
        checkpoint.save(state, path)
        assert checkpoint.load(path)[0] == state


def test_every_flipped_byte_and_every_cut_is_noticed(path):
    good = path.read_bytes()
    for index in range(len(good)):
        for bad in (good[:index], good[:index] + bytes([good[index] ^ 1]) + good[index + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(ValueError, match="is damaged"):
                checkpoint.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"format": "polarmesh.train", "version": 3}, "version 3.*upgrade"),
        ({"format": "polarmesh.train", "version": 1}, "field is missing"),
        ({"format": "other"}, "did not write it"),
        ({"object": Path()}, "more than tensors"),
    ],
)
def test_whole_files_that_are_not_this_format(path, contents, message):
    path.write_bytes(checkpoint.with_checksum(contents))
    with pytest.raises(ValueError, match=message):
        checkpoint.load(path)


def test_a_full_disk_leaves_the_old_checkpoint_and_no_litter(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"checkpoint\.pt \(No space left"):
        checkpoint.save(dataclasses.replace(STATE, step=4), path)
    assert checkpoint.load(path)[0].step == 3
    assert list(path.parent.iterdir()) == [path]
