"""Conversions between NumPy, torch and files, checked against the safetensors package."""

import weakref

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import fedmq
import fedmq.flower

TORCH_TYPES = """float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8
    bool complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle.safetensors"


def assert_tensors_equal(tensors, expected):
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert tensor.tolist() == expected[name].tolist(), name


def test_every_dtype_round_trips(path):
    values = torch.tensor([[1, 2, 4], [8, 16, 32]])
    tensors = {name: values.to(getattr(torch, name)) for name in TORCH_TYPES.split()}
    fedmq.save(tensors, path)
    assert_tensors_equal(safetensors.torch.load_file(path), tensors)

    safetensors.torch.save_file(tensors, path)
    arrays = fedmq.load(path)
    assert {name: array.dtype.name for name, array in arrays.items()} == {n: n for n in tensors}
    assert_tensors_equal(fedmq.to_torch(arrays), tensors)


def test_float4_round_trips(path):
    pairs = torch.arange(250, 256, dtype=torch.uint8).reshape(2, 3)
    safetensors.torch.save_file({"w": pairs.view(torch.float4_e2m1fn_x2)}, path)
    fedmq.save(fedmq.to_torch(fedmq.load(path)), path)
    tensor = safetensors.torch.load_file(path)["w"]
    assert tensor.dtype == torch.float4_e2m1fn_x2
    assert tensor.view(torch.uint8).tolist() == pairs.tolist()


def test_float6_round_trips(path):
    header = b'{"w":{"dtype":"F6_E3M2","shape":[2,4],"data_offsets":[0,6]}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"abcdef")
    fedmq.save(fedmq.load(path), path)
    [(name, tensor)] = safetensors.deserialize(path.read_bytes())
    assert (name, tensor) == ("w", {"dtype": "F6_E3M2", "shape": [2, 4], "data": b"abcdef"})


def test_saves_arrays_with_any_strides_and_byte_order(path):
    matrix = np.arange(24, dtype=np.float32).reshape(4, 6)
    arrays = {
        "fortran": np.asfortranarray(matrix),
        "strided": matrix[::-1, ::2],
        "repeated": np.broadcast_to(matrix[0], (3, 6)),
        "big-endian": matrix.astype(">f8"),
        "unaligned": np.frombuffer(b"\0" + matrix.tobytes(), np.float32, offset=1),
        "scalar": np.array(7, ">i8"),
        "numpy scalar": np.float16(0.5),
        "empty": np.zeros((0, 3), np.int32),
        "bf16 \N{GREEK SMALL LETTER BETA}": matrix.astype(ml_dtypes.bfloat16).T,
    }
    fedmq.save(arrays, path)
    expected = {name: np.asarray(a, a.dtype.type) for name, a in arrays.items()}
    assert_tensors_equal(safetensors.numpy.load_file(path), expected)
    assert_tensors_equal(fedmq.load(path), expected)


def test_saves_tied_sparse_and_strided_torch_tensors(path):
    tied = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3))
    tensors = {
        "embedding": tied,
        "head": tied,
        "with history": (tied * 2).bfloat16().T,
        "channels last": torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "sparse": torch.eye(3).to_sparse(),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "bf16 scalar": torch.tensor(3, dtype=torch.bfloat16),
        **torch.nn.BatchNorm1d(2).state_dict(),
    }
    fedmq.save(tensors, path)
    assert_tensors_equal(
        safetensors.torch.load_file(path), {n: t.to_dense() for n, t in tensors.items()}
    )


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_view_shares_and_retains_memory_block(path, dtype):
    fedmq.save({"a": np.zeros(1 << 20, dtype), "b": np.ones(2, dtype)}, path)
    params = fedmq.load(path)
    array, tensor = params["b"], fedmq.to_torch(params)["b"]
    block = weakref.ref(array.base)
    del params
    tensor += 1
    assert array.tolist() == [2, 2]
    del array, tensor
    assert block() is None


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ([np.zeros(1)], TypeError, "params must be a dict, not list"),
        ({3: np.zeros(1)}, TypeError, "params: the name 3"),
        ({"a\0b": np.zeros(1)}, ValueError, "params: the name .* NUL"),
        ({"w": None}, TypeError, r"params\['w'\] must be a tensor .* NoneType"),
        ({"w": np.zeros(1, np.complex128)}, TypeError, r"params\['w'\] .* complex128"),
        ({"w": torch.zeros(1, device="meta")}, TypeError, r"params\['w'\] cannot be read"),
    ],
)
def test_save_rejects_invalid_params(path, params, error, message):
    with pytest.raises(error, match=message):
        fedmq.save(params, path)
    assert not path.exists()


def test_loads_bfloat16_before_ml_dtypes_is_imported(path, processes):
    safetensors.torch.save_file({"w": torch.ones(1, dtype=torch.bfloat16)}, path)
    source = """
        import fedmq, sys
        assert "ml_dtypes" not in sys.modules
        print(fedmq.load(sys.argv[1])["w"].dtype)
    """
    assert processes.start_python(source, path).wait().stdout == "bfloat16\n"


def test_load_rejects_pickle(tmp_path):
    torch.save({"w": torch.zeros(1)}, tmp_path / "model.pt")
    with pytest.raises(fedmq.Invalid, match=r"model\.pt.*(pickle|PyTorch)"):
        fedmq.load(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("name", "magic_bytes", "message"),
    [
        ("model.weights.h5", b"\x89HDF\r\n\x1a\n", "HDF5.*get_weights"),
        ("model.keras", b'PK\3\4metadata.json{"keras_version": "3.8.0"}', "Keras.*get_weights"),
        ("pytorch_model.bin", b"\x80\x02}q\x00.", "pickle.*torch.load"),
        ("model.gguf", b"GGUF\3\0\0\0", "GGUF"),
    ],
)
def test_load_identifies_other_format_in_file_and_directory(tmp_path, name, magic_bytes, message):
    (tmp_path / name).write_bytes(magic_bytes + bytes(100))
    for path in tmp_path / name, tmp_path:
        with pytest.raises(fedmq.Invalid, match=f"{name}: .*{message}"):
            fedmq.load(path)


def test_suggested_npz_conversion_preserves_array_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("weights.npz", *(np.full(1, index) for index in range(12)))
    with pytest.raises(fedmq.Invalid) as error:
        fedmq.load("weights.npz")
    suggested_code = str(error.value).partition("in Python: ")[2]
    exec(suggested_code, {"fedmq": fedmq, "numpy": np, "PATH": "weights.npz"})
    arrays = fedmq.flower.to_arrays(fedmq.load("model.safetensors"))
    assert np.concatenate(arrays).tolist() == list(range(12))
