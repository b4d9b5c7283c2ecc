"""Deltas from a server, in the commands, and in transformers."""

import json

import pytest
import torch
from typer.testing import CliRunner

import streamblob as sb
import streamblob.torch
from streamblob.cli import app
from tests.sources.web_server import WebServer
from tests.support import assert_same

from .steps import save_chain, weights


@pytest.fixture
def small(tmp_path):
    return save_chain(tmp_path, 2, weights(rows=3))


def test_from_a_server(small):
    with WebServer() as web:
        web.files.update({f"run/{path.name}": path.read_bytes() for path, _ in small})
        assert_same(sb.sync.load(f"{web.url}/run/2.sblob"), small[2][1])
        del web.files["run/0.sblob"]
        with pytest.raises(FileNotFoundError, match=r"needs its base '0\.sblob'"):
            sb.sync.load(f"{web.url}/run/2.sblob")
        sb.sync.update(f"{web.url}/run/1.sblob", small[0][1])
        assert_same(small[0][1], small[1][1])


def test_the_commands(tmp_path, small):
    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        return result.exit_code, result.output

    (away := tmp_path / "away").mkdir()
    base, delta = small[0][0], away / "d.sblob"
    assert run("convert", small[2][0], delta, "--base", base)[0] == 0
    for command in ("load", "verify", "inspect"):
        status, said = run(command, delta)
        assert status == 1 and "needs its base '0.sblob'" in said
        assert run(command, delta, "--base", base)[0] == 0
    assert run("convert", delta, away / "flat.safetensors", "--source-base", base)[0] == 0
    assert run("diff", away / "flat.safetensors", small[2][0])[0] == 0
    assert f"A delta of {small[1][0]}" in run("inspect", small[2][0], "--stats")[1]
    assert json.loads(run("inspect", small[2][0], "--json")[1])["base"] == str(small[1][0])


@pytest.mark.slow
def test_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=99)
    )
    model.save_pretrained(tmp_path)
    model.lm_head.weight.data[5] += 1
    sb.sync.save(tmp_path / "tuned.sblob", model.state_dict(), base=tmp_path)
    assert (tmp_path / "tuned.sblob").stat().st_size < 1500
    loaded = streamblob.torch.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "tuned.sblob")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.streamblob_report.verified
