"""The baseline for `fedmq aggregate`: python numpy_mean.py OUTPUT FILE..."""

import sys

import ml_dtypes  # noqa: F401 (registers bfloat16 with NumPy)
import numpy as np
from safetensors.numpy import load_file, save_file


def main(output_path: str, first_path: str, *other_paths: str) -> None:
    model = load_file(first_path)
    sums = {name: values.astype(np.float64) for name, values in model.items()}
    for path in other_paths:
        for name, values in load_file(path).items():
            sums[name] += values
    file_count = 1 + len(other_paths)
    save_file(
        {name: (sums[name] / file_count).astype(model[name].dtype) for name in model}, output_path
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
