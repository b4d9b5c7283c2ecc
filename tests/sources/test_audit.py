import pytest
import safetensors.numpy

import streamblob as sb
from tests.support import random_tensors


def test_every_checkpoint_in_a_bucket(bucket):
    tensors, options = random_tensors(3), {"storage_options": bucket.options}
    sb.sync.save(f"{bucket.url}/runs/a/step-1.sblob", tensors, **options)
    sb.sync.convert(f"{bucket.url}/runs/a/step-1.sblob", f"{bucket.url}/model/", layout="hub", **options)
    bucket.put("runs/b/cut.sblob", bucket.get("runs/a/step-1.sblob")[:-9])
    bucket.put("plain.safetensors", safetensors.numpy.save(tensors))
    found = {each.path.removeprefix(bucket.url): each.status for each in sb.sync.audit(bucket.url, **options)}
    assert found == {
        "/plain.safetensors": "no checksums",
        "/model/model.safetensors": "sound",
        "/runs/a/step-1.sblob": "sound",
        "/runs/b/cut.sblob": "damaged",
    }
    assert sb.sync.diff(f"{bucket.url}/model/", f"{bucket.url}/plain.safetensors", **options).equal
    with pytest.raises(FileExistsError):
        sb.sync.convert(f"{bucket.url}/model/", f"{bucket.url}/plain.safetensors", no_clobber=True, **options)
