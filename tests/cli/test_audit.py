import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamblob as sb
from tests.support import flip_bit, offset_of, random_tensors

from .test_commands import run

EXPECTED = {
    "a/cut.sblob": "damaged",
    "a/deep/flipped.pt": "damaged",
    "a/junk.ckpt": "could not be read",
    "a/plain.safetensors": "no checksums",
    "lost/m-00002-of-00002.safetensors": "damaged",
    "model/model.safetensors.index.json": "sound",
    "model/optimizer.pt": "sound",
    "ranks/rank-0.sblob": "sound",
}


@pytest.fixture
def root(tmp_path):
    tensors = random_tensors()
    for name in ("a/cut.sblob", "a/deep/flipped.pt", "model/optimizer.pt", ".git/hidden.sblob"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        sb.sync.save(tmp_path / name, tensors)
    sb.sync.save(tmp_path / "model", tensors, max_shard_size=5000)
    sb.sync.save(tmp_path / "lost/m-00002-of-00002.safetensors", tensors)
    for rank in range(2):
        share = sb.DistTensorView((2, 3), np.ones((1, 3)), grid=(2,), coordinate=(rank,), split=(0,))
        sb.sync.save(tmp_path / f"ranks/rank-{rank}.sblob", {"w": share})
    os.truncate(tmp_path / "a/cut.sblob", 5000)
    flip_bit(tmp_path / "a/deep/flipped.pt", offset_of(tmp_path / "a/deep/flipped.pt", tensors["layer.2"]))
    save_file(tensors, tmp_path / "a/plain.safetensors")
    (tmp_path / "a/junk.ckpt").write_text("version https://git-lfs.github.com/spec/v1")
    (tmp_path / "a/notes.txt").write_text("hello")
    (tmp_path / "a/deep/loop").symlink_to(tmp_path)
    return tmp_path


def test_every_checkpoint_gets_a_line(root):
    result = run("verify", "--recursive", root, "--json")
    lines = {
        os.path.relpath(each["path"], root): each for each in map(json.loads, result.stdout.splitlines())
    }
    assert (result.exit_code, {path: each["status"] for path, each in lines.items()}) == (1, EXPECTED)
    assert len(lines["model/model.safetensors.index.json"]["files"]) == 4
    assert len(lines["ranks/rank-0.sblob"]["files"]) == 2
    assert lines["a/deep/flipped.pt"]["damaged"][0]["tensors"] == ["layer.2"]
    sound = run("verify", "-r", root / "model", root / "ranks")
    assert (sound.exit_code, len(sound.stdout.splitlines()), sound.stderr) == (
        0,
        3,
        "3 checkpoints: 3 sound\n",
    )


async def test_sealing_goes_on_after_a_failure(root):
    found = {os.path.relpath(each.path, root): each async for each in sb.audit(root, seal=True)}
    assert {path: each.status for path, each in found.items()} == EXPECTED | {"a/plain.safetensors": "sound"}
    assert list(root.rglob("*.crc32")) == [root / "a/plain.safetensors.crc32"]


def test_nothing_to_audit_is_an_error(tmp_path):
    assert "no checkpoint under" in run("seal", "--recursive", tmp_path).stdout
    sb.sync.save(tmp_path / "run/a.sblob", random_tensors(), compress=True)
    result = run("verify", "--recursive", "--json", tmp_path / "absent", tmp_path / "run")
    statuses = [json.loads(line)["status"] for line in result.stdout.splitlines()]
    assert (result.exit_code, statuses) == (1, ["could not be read", "sound"])
    assert run("seal", "--recursive", "--replace", tmp_path).exit_code == 2
