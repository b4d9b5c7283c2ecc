"""Opens what streamblob writes in Caffe2 and ExecuTorch themselves, and loads what they write.

Neither fits in the project's environment, so each gets its own and this is not part of CI:

    micromamba create -y -p /tmp/caffe2 -c conda-forge python=3.9 pip
    /tmp/caffe2/bin/pip install torch==1.10.2 "protobuf<3.21" "numpy<1.24" future six
    python -m venv /tmp/executorch && /tmp/executorch/bin/pip install executorch==1.5.1 torch==2.13.0
    python scripts/check_writers.py --caffe2 /tmp/caffe2/bin/python --executorch /tmp/executorch/bin/python

The script runs itself under those interpreters, so it keeps to Python 3.9 and imports late.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np

CAFFE2_DTYPES = "float32 float64 float16 int8 uint8 int16 uint16 int32 int64 bool"
EXECUTORCH_DTYPES = (
    f"{CAFFE2_DTYPES} uint32 uint64 bfloat16 float8_e5m2 float8_e4m3fn float8_e5m2fnuz float8_e4m3fnuz"
)
METADATA = {"step": 7}


def describe(value):
    """A value as JSON that every environment arrives at alike."""
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.name, list(value.shape), value.tobytes().hex()]
    if isinstance(value, (list, np.ndarray)):
        return [describe(item) for item in value]
    return (value.encode() if isinstance(value, str) else value).hex()


def samples(dtypes):
    generator = np.random.default_rng(0)
    values = {}
    for name in dtypes.split():
        if "int" in name:
            limits = np.iinfo(name)
            values[name] = generator.integers(limits.min, limits.max, (7, 5, 9), name, endpoint=True)
        else:
            normal = generator.standard_normal((7, 5, 9))
            values[name] = normal > 0 if name == "bool" else normal.astype(name)
    values["tied"] = values["float32"]
    values["scalar"] = np.array(1.5, "float32")
    values["empty"] = np.zeros((0, 4), "float32")
    values["gpu_0/größe"] = generator.standard_normal((4, 5, 2, 3), "float32").transpose(0, 3, 1, 2)
    return values


def compare(what, actual, expected):
    if wrong := [name for name in {**actual, **expected} if actual.get(name) != expected.get(name)]:
        raise SystemExit(f"FAILED {what}: {wrong}")
    print(f"ok  {what} ({len(expected)} values)")


def run_inside(python, name, folder):
    subprocess.run([python, __file__, "--inside", name, str(folder)], check=True)
    return json.loads((folder / "seen.json").read_text())


def check_caffe2(python, folder):
    import streamblob as sb

    values = {**samples(CAFFE2_DTYPES), "text": "é世", "bytes": b"\xff\0", "vocab": [["a", ""], ["b", "δ"]]}
    sb.sync.save(folder / "whole.minidb", values)
    sb.sync.save(folder / "chunked.minidb", values, chunk_size=64, metadata=METADATA)
    seen = run_inside(python, "caffe2", folder)
    expected = {name: describe(value) for name, value in values.items()}
    for name in ("whole.minidb", "chunked.minidb"):
        compare(f"Caffe2's Load reads our {name}", seen[name], expected)
    for name in ("theirs.minidb", "init_net.pb"):
        loaded = {key: describe(array) for key, array in sb.sync.load(folder / name).items()}
        compare(f"we read Caffe2's {name}", loaded, seen[name])


def inside_caffe2(folder):
    from caffe2.python import core, workspace

    def fetched(name):
        value = workspace.FetchBlob(name) if not name.startswith("q_") else workspace.FetchInt8Blob(name).data
        return describe(value)

    seen = {}
    for name in ("whole.minidb", "chunked.minidb"):
        workspace.ResetWorkspace()
        options = {"db": str(folder / name), "db_type": "minidb", "absolute_path": 1}
        workspace.RunOperatorOnce(core.CreateOperator("Load", [], [], load_all=1, **options))
        seen[name] = {blob: fetched(blob) for blob in workspace.Blobs()}

    workspace.ResetWorkspace()
    net = core.Net("init")
    quantized = {"shape": [2, 3], "Y_scale": 0.5, "Y_zero_point": 3}
    net.Int8GivenTensorFill([], "q_bytes", values=bytes([0, 1, 127, 128, 200, 255]), **quantized)
    net.Int8GivenIntTensorFill([], "q_ints", values=[-(2**31), -1, 0, 1, 300, 2**31 - 1], **quantized)
    net.GivenTensorFill([], "large", shape=[300, 100], values=np.linspace(-1, 1, 30000, dtype="float32"))
    net.GivenTensorFill([], "doubles", shape=[2], values=[0.5, -3.0], dtype=core.DataType.DOUBLE)
    net.ConstantFill([], "zeros", shape=[2, 2])
    net.ConstantFill([], "halves", shape=[3], value=0.5)
    net.ConstantFill([], "inferred", shape=[3], value=7)
    net.ConstantFill([], "ints", shape=[], value=-7, dtype=core.DataType.INT32)
    net.ConstantFill([], "flags", shape=[2], value=True, dtype=core.DataType.BOOL)
    (folder / "init_net.pb").write_bytes(net.Proto().SerializeToString())
    workspace.RunNetOnce(net)
    blobs = workspace.Blobs()
    options = {"db": str(folder / "theirs.minidb"), "db_type": "minidb", "absolute_path": 1}
    workspace.RunOperatorOnce(core.CreateOperator("Save", blobs, [], chunk_size=1000, **options))
    seen["init_net.pb"] = seen["theirs.minidb"] = {blob: fetched(blob) for blob in blobs}
    return seen


def check_executorch(python, folder):
    import streamblob as sb

    values = {**samples(EXECUTORCH_DTYPES), "opaque": b"backend bytes"}
    sb.sync.save(folder / "plain.ptd", values)
    sb.sync.save(folder / "noted.ptd", values, metadata=METADATA)
    weight, bias = np.arange(12, dtype="float32").reshape(3, 4), np.array([1, 2, 3], "float32")
    sb.sync.save(folder / "linear.ptd", {"weight": weight, "bias": bias}, metadata=METADATA)
    seen = run_inside(python, "executorch", folder)
    expected = {name: describe(value) for name, value in values.items()}
    for name in ("plain.ptd", "noted.ptd"):
        compare(f"ExecuTorch's deserializer reads our {name}", seen[name], expected)
    compare("its runtime computes with our linear.ptd", seen["run"], {"y": describe(weight.sum(1) + bias)})
    loaded = [describe(array) for array in sb.sync.load(folder / "stateful.pte").values()]
    found = {name: value for name, value in seen["stateful.pte"].items() if value in loaded}
    compare("we read the constants and mutable state of its stateful.pte", found, seen["stateful.pte"])


def inside_executorch(folder):
    import torch
    from executorch import exir
    from executorch.exir._serialize._cord import Cord
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
    from executorch.extension.pybindings.portable_lib import _load_for_executorch

    # ExecuTorch's scalar types are torch's, in torch's order.
    names = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float16", 6: "float32"}
    names.update({7: "float64", 11: "bool", 15: "bfloat16", 27: "uint16", 28: "uint32", 29: "uint64"})

    def described(data, layout):
        if layout is None:
            return describe(data)
        kind = layout.scalar_type
        dtype = names.get(kind) or kind.name.lower().replace("float8", "float8_").replace("__", "_")
        stored = np.frombuffer(data, f"u{getattr(torch, dtype).itemsize}")
        stored = stored.reshape([layout.sizes[dim] for dim in layout.dim_order])
        return [dtype, *describe(stored.transpose(np.argsort(layout.dim_order)))[1:]]

    def export(module, name, **options):
        program = exir.to_edge(torch.export.export(module, (torch.ones(4),)))
        (folder / name).write_bytes(program.to_executorch(exir.ExecutorchBackendConfig(**options)).buffer)
        return str(folder / name)

    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.rand(4))
            self.register_buffer("total", torch.rand(4))

        def forward(self, x):
            return self.total.add_(x) * self.scale

    seen = {}
    for name in ("plain.ptd", "noted.ptd"):
        payload = FlatTensorSerializer().deserialize(Cord((folder / name).read_bytes()))
        seen[name] = {
            key: described(payload.buffers[entry.buffer_index], entry.tensor_layout)
            for key, entry in payload.named_data.items()
        }
    program = export(torch.nn.Linear(4, 3), "linear.pte", external_constants=True)
    (result,) = _load_for_executorch(program, str(folder / "linear.ptd")).forward((torch.ones(4),))
    seen["run"] = {"y": describe(result.numpy())}
    module = Stateful()
    seen["stateful.pte"] = {name: describe(value.numpy()) for name, value in module.state_dict().items()}
    export(module, "stateful.pte", passes=[InitializedMutableBufferPass(["total"])])
    return seen


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--caffe2", metavar="PYTHON", help="an interpreter that has caffe2.python")
    parser.add_argument("--executorch", metavar="PYTHON", help="an interpreter that has executorch")
    parser.add_argument("--inside", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        name, folder = options.inside[0], Path(options.inside[1])
        seen = {"caffe2": inside_caffe2, "executorch": inside_executorch}[name](folder)
        (folder / "seen.json").write_text(json.dumps(seen))
        return
    if not options.caffe2 and not options.executorch:
        parser.error("name --caffe2, --executorch or both")
    for check, python in ((check_caffe2, options.caffe2), (check_executorch, options.executorch)):
        if python:
            with tempfile.TemporaryDirectory() as folder:
                check(python, Path(folder))


if __name__ == "__main__":
    main()
