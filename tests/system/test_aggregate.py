"""fedmq aggregate, against NumPy, the safetensors package and exact fractions."""

import json
import os
import pickle
import resource
import signal
import struct
import zipfile
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from support import FEDMQ, wait_until

FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int64, np.int32, np.int16, np.int8, np.uint64, np.uint32, np.uint16, np.uint8]
ONES = {"w": np.ones(3, np.float32)}


@pytest.fixture
def save_model(tmp_path):
    def write(name, tensors, metadata=None):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        save_file(tensors, path, metadata)
        return path

    return write


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "moyenné.safetensors"


@pytest.fixture
def aggregate(fedmq, output_path):
    def run(*arguments):
        fedmq("aggregate", "-o", output_path, *arguments)
        return load_file(output_path)

    return run


@pytest.fixture
def get_aggregate_error(fedmq, output_path):
    """Returns the stderr of a failing run, which must keep the old output and create no file."""

    def run(*arguments, code=1, **options):
        output_path.write_text("old")
        before = set(output_path.parent.iterdir())
        error = fedmq("aggregate", "-o", output_path, *arguments, code=code, **options).stderr
        assert output_path.read_text() == "old"
        assert set(output_path.parent.iterdir()) == before
        return error

    return run


def make_random_model(seed):
    rng = np.random.default_rng(seed)
    model = {np.dtype(t).name: rng.normal(size=(7, 19)).astype(t) for t in FLOATS}
    for t in INTEGERS:
        model[np.dtype(t).name] = rng.integers(np.iinfo(t).min, np.iinfo(t).max, 131, t)
    model["bool"] = rng.random(131) < 0.5
    model['größe/"0"\n'] = np.array(seed, np.int64)
    model["empty"] = np.zeros((0, 4), np.float32)
    return model


def write_sparse(path, count):
    """Writes a sparse file of `count` F32 zeros."""
    header = json.dumps({"w": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}})
    path.write_bytes(struct.pack("<Q", len(header)) + header.encode())
    os.truncate(path, path.stat().st_size + 4 * count)
    return path


@pytest.mark.parametrize("count", [1, 3, 70])
def test_averages_every_dtype_exactly(save_model, aggregate, count):
    models = [make_random_model(seed) for seed in range(count)]
    weights = [0.1 * (1 + i % 5) for i in range(count)]
    paths = [save_model(f"{i}.safetensors", model) for i, model in enumerate(models)]
    result = aggregate(*paths, "--weights", ",".join(map(repr, weights)))

    assert result.keys() == models[0].keys()
    normalized_weights = np.array([Fraction(w) for w in weights]) / sum(map(Fraction, weights))
    for name, actual in result.items():
        assert (actual.dtype, actual.shape) == (models[0][name].dtype, models[0][name].shape)
        rows = np.array([[Fraction(x) for x in m[name].ravel().tolist()] for m in models], object)
        exact = normalized_weights @ rows
        if actual.dtype in FLOATS:
            bound = np.spacing(abs(actual.ravel())).astype(float) / 2
            bound = bound + (count + 2) * 2.0**-52 * (normalized_weights @ abs(rows))
            assert all(
                abs(np.array([Fraction(x) for x in actual.ravel().tolist()]) - exact) <= bound
            )
        else:
            assert actual.ravel().tolist() == [round(x) for x in exact]


@pytest.mark.parametrize(
    ("count", "options", "trim"),
    [
        (1, "median", 0),
        (5, "median", 2),
        (8, "median", 3),
        (3, "trimmed_mean", 1),
        (4, "trimmed_mean", 1),
        (8, "trimmed_mean", 1),
        (10, "trimmed_mean", 2),
        (100, "trimmed_mean --fraction 0.29", 29),
    ],
)
def test_median_and_trimmed_mean_match_numpy(save_model, aggregate, count, options, trim):
    models = [make_random_model(seed) for seed in range(count)]
    result = aggregate(
        *(save_model(str(i), m) for i, m in enumerate(models)), "--method", *options.split()
    )

    assert result.keys() == models[0].keys()
    for name, actual in result.items():
        rows = np.array([model[name].ravel() for model in models])
        if actual.dtype in FLOATS:
            rows = np.sort(rows.astype(float), axis=0)
            expected = np.median(rows, 0) if options == "median" else rows[trim:-trim].mean(0)
            half_ulp = np.spacing(abs(actual.ravel())).astype(float) / 2
            assert all(abs(actual.ravel().astype(float) - expected) <= half_ulp + 1e-15)
        else:
            middle = np.sort(rows, axis=0)[trim : count - trim].astype(object)
            assert actual.ravel().tolist() == [
                round(Fraction(x, len(middle))) for x in middle.sum(0)
            ]


def test_median_spans_tiles_and_stripes(save_model, aggregate):
    rows = np.random.default_rng(0).normal(size=(3, 600_001)).astype(np.float32)
    paths = [save_model(str(i), {"w": row}) for i, row in enumerate(rows)]
    assert np.array_equal(aggregate(*paths * 13, "--method=median")["w"], np.median(rows, 0))


def test_summary_reports_trim_count(save_model, fedmq, output_path):
    command = [
        "aggregate",
        "-o",
        output_path,
        *[save_model("a", ONES)] * 4,
        "--method=trimmed_mean",
    ]
    for options, trim_count in ((["--fraction=0.2"], 0), ([], 1)):
        summary = (
            f"trimmed mean of 4 models, with {trim_count} dropped at each end, to {output_path}"
        )
        assert summary in fedmq(*command, *options).stdout


def test_writes_many_stripes_and_tensors_at_correct_offsets(save_model, aggregate):
    values = np.arange(1_500_000, dtype=np.float32)
    models = [{f"t{i}": part * k for i, part in enumerate(np.split(values, 3000))} for k in (1, 5)]
    result = aggregate(
        save_model("a", models[0]), save_model("b", models[1]), "--weights", "3, 1e0"
    )
    assert np.array_equal(np.concatenate([result[name] for name in models[0]]), values * 2)


def test_overwrites_input_and_keeps_first_metadata(save_model, fedmq):
    first = save_model("a", ONES, {"format": "pt", "note": "café"})
    first.chmod(0o600)
    fedmq("aggregate", "-o", first, first, save_model("b", {"w": ONES["w"] * 3}, {"other": "x"}))
    with safe_open(first, "numpy") as result:
        assert result.metadata() == {"format": "pt", "note": "café"}
        assert result.get_tensor("w").tolist() == [2, 2, 2]
    assert first.stat().st_mode & 0o777 == 0o600


def test_mixes_sharded_and_single_file_models(save_model, aggregate, tmp_path):
    model = make_random_model(1)
    weight_map = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(model)}
    for shard in set(weight_map.values()):
        save_model(
            f"sharded/{shard}", {name: model[name] for name in model if weight_map[name] == shard}
        )
    index = tmp_path / "sharded/model.safetensors.index.json"
    text = json.dumps({"metadata": {"total_size": 1}, "weight_map": weight_map}, indent=2)
    index.write_text(text, encoding="utf-8-sig", newline="\r\n")
    result = aggregate(index, save_model("whole", model), index.parent)
    assert {k: v.tobytes() for k, v in result.items()} == {k: v.tobytes() for k, v in model.items()}


@pytest.mark.parametrize("method", ["mean", "median"])
def test_keeps_non_finite_values_common_to_all_files(save_model, aggregate, method):
    a, b = (save_model(str(x), {"w": np.array([-np.inf, x, np.nan], np.float16)}) for x in (1, 3))
    np.testing.assert_array_equal(aggregate(a, b, "--method", method)["w"], [-np.inf, 2, np.nan])


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(("value", "value_text"), [(np.nan, "NaN"), (-np.inf, "-Inf")])
def test_non_finite_error_names_file_and_tensor(
    save_model, get_aggregate_error, position, value, value_text
):
    good = np.zeros(600_000, np.float32)
    bad = good.copy()
    bad[-1] = value
    paths = [save_model("good", {"a": good, "b": good})] * 2
    paths.insert(position, save_model("bad", {"a": good, "b": bad}))
    assert f'bad: tensor "b": value 599999 is {value_text}' in get_aggregate_error(*paths)
    assert f'bad: tensor "b": value 599999 is {value_text}' in get_aggregate_error(
        *paths, "--method=median"
    )


def test_reports_layout_mismatch(save_model, get_aggregate_error):
    w = np.zeros((2, 3), np.float32)
    a, b = (
        save_model("a", {"fc": w, "head": w}),
        save_model("b", {"module.fc": w, "head": w.reshape(3, 2)}),
    )
    error = get_aggregate_error(a, b)
    assert f"{b} does not match {a}" in error
    assert '1 missing ("fc"); 1 unexpected ("module.fc")' in error
    assert '"head" is F32 [3, 2] instead of F32 [2, 3]' in error


def test_matches_tensors_by_name_in_files_of_equal_size(
    save_model, aggregate, get_aggregate_error, tmp_path
):
    first = save_model("a", {"x": np.float32([1]), "y": np.float32([10])})
    swapped = first.read_bytes().replace(b'"x"', b'"z"').replace(b'"y"', b'"x"')
    (tmp_path / "renamed").write_bytes(swapped)
    (tmp_path / "swapped").write_bytes(swapped.replace(b'"z"', b'"y"'))
    assert aggregate(first, "swapped") == {"x": 5.5, "y": 5.5}
    assert '1 missing ("y")' in get_aggregate_error(first, "renamed")


def test_averages_complex_values_as_pairs(save_model, aggregate):
    paths = (
        save_model("a", {"z": np.complex64([1 + 2j])}),
        save_model("b", {"z": np.complex64([4 - 8j])}),
    )
    assert aggregate(*paths) == {"z": 2.5 - 3j}


def test_rejects_differing_opaque_tensor(save_model, get_aggregate_error):
    paths = [save_model(f"{n}", {"w": np.full(2, n, ml_dtypes.float8_e4m3fn)}) for n in (1, 2)]
    message = f'{paths[1]} differs from {paths[0]}: tensor "w": F8_E4M3 cannot be averaged'
    assert message in get_aggregate_error(*paths)


def test_identifies_unsupported_file_formats(save_model, get_aggregate_error, tmp_path):
    np.savez(tmp_path / "a.npz", **ONES)
    np.save(tmp_path / "a.npy", ONES["w"])
    (tmp_path / "a.bin").write_bytes(pickle.dumps(ONES))
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", pickle.dumps(ONES))
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    (tmp_path / "short").write_bytes(save_model("whole", ONES).read_bytes()[:-1])
    for name, expected_message in {
        "a.npz": "dict(numpy.load(",
        "a.npy": ".npy array",
        "a.bin": "Python pickle",
        "a.pt": "PyTorch pickle",
        "pointer": "git lfs pull",
        "short": "the file is truncated",
        "absent": "No such file",
    }.items():
        error = get_aggregate_error("whole", name)
        assert f"{name}: " in error
        assert expected_message in error


@pytest.mark.parametrize(
    ("option", "expected_message"),
    [
        ("--weights=1", "one weight for each file: 2, not 1"),
        ("--weights=1,2,3", "one weight for each file: 2, not 3"),
        ("--weights=1,", '"" is not a number'),
        ("--weights=1;2", '"1;2" is not a number'),
        ("--weights=1,-1", "the weight is -1"),
        ("--weights=1,nan", "the weight is nan"),
        ("--weights=1,1e16", "from 0 to 9007199254740992"),
        ("--weights=0,0", "sum to zero"),
        ("--method=krum", "--method must be mean, median or trimmed_mean"),
        ("--method=median --weights=1,2", "omit --weights"),
        ("--method=median --fraction=0.1", "--fraction needs --method trimmed_mean"),
        ("--fraction=0.1", "--fraction needs --method trimmed_mean"),
        ("--method=trimmed_mean --fraction=0.5", 'from 0 to below 0.5, not "0.5"'),
        ("--method=trimmed_mean --fraction=0,2", 'not "0,2"'),
        ("--method=trimmed_mean --fraction=nan", 'not "nan"'),
    ],
)
def test_rejects_invalid_options(save_model, get_aggregate_error, option, expected_message):
    path = save_model("a", ONES)
    assert expected_message in get_aggregate_error(path, path, *option.split(), code=2)


def test_failed_write_keeps_old_output(get_aggregate_error, output_path, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, 3 << 20))

    error = get_aggregate_error(write_sparse(tmp_path / "a", 2 << 20), preexec_fn=limit_file_size)
    assert f"cannot write {output_path}: File too large" in error


def test_interrupted_run_leaves_no_file(processes, output_path, tmp_path):
    paths = [write_sparse(tmp_path / "a", 1 << 30)] * 200
    before = set(tmp_path.iterdir())
    child = processes.start(FEDMQ, "aggregate", "-o", output_path, *paths)
    wait_until(
        lambda: any(temporary.stat().st_size for temporary in tmp_path.glob(".fedmq-*")),
        "the temporary file",
    )
    child.stop(code=-signal.SIGTERM)
    assert set(tmp_path.iterdir()) == before
