import pytest
import torch
import transformers as hf

import streamblob.torch as sbt
from tests.adapters.test_pretrained import llama
from tests.support import assert_same, flip_bit


@pytest.mark.slow
@pytest.mark.parametrize("call", ["load", "load_module", "from_pretrained"])
def test_an_adapter_loads_through_the_cache_and_reports_repairs(served, tmp_path, call):
    def load():
        if call == "load":
            return sbt.load(served, cache=tmp_path / "cache"), None
        if call == "load_module":
            report = sbt.load_module(model := llama(), served, cache=tmp_path / "cache")
            return model.state_dict(), report
        model = sbt.from_pretrained(hf.LlamaForCausalLM, served, cache=tmp_path / "cache")
        return model.state_dict(), model.streamblob_report

    torch.manual_seed(0)
    (saved := llama()).save_pretrained(tmp_path)
    load()
    (entry,) = tmp_path.glob("cache/objects-*/*")
    flip_bit(entry, entry.stat().st_size - 1)
    state, report = load()
    assert_same(state, saved.state_dict())
    assert entry.read_bytes().endswith((tmp_path / "model.safetensors").read_bytes())
    assert report is None or len(report.repaired) == 1
