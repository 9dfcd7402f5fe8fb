"""The codecs of docs/algorithms.md, in NumPy."""

import ml_dtypes
import numpy as np

BLOCK_VALUE_COUNT = 256
CODE_DTYPES = {"int8": np.int8, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}


def encode_blocks(compression, delta):
    """Yields the scale and the codes of each block of the float32 `delta`."""
    for start in range(0, delta.size, BLOCK_VALUE_COUNT):
        block = delta[start : start + BLOCK_VALUE_COUNT]
        max_magnitude = np.abs(block).max()
        if compression == "int8":
            scale = max_magnitude / np.float32(127)
        else:
            scale = np.ldexp(np.float32(max_magnitude > 0), np.frexp(max_magnitude)[1] - 1)
        scale = max(scale, np.finfo(np.float32).tiny)
        scaled = np.rint(block / scale) if compression == "int8" else block / scale
        yield scale, scaled.astype(CODE_DTYPES[compression])


def encode_payload(compression, delta):
    return b"".join(
        scale.tobytes() + codes.tobytes() for scale, codes in encode_blocks(compression, delta)
    )


def _to_float64(values):
    return values.astype(np.float64).ravel()


def _round_to_dtype(values, dtype):
    if dtype != ml_dtypes.bfloat16:
        return values.astype(dtype)
    fraction, exponent = np.frexp(values)  # ml_dtypes would round twice, via float32
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype(dtype)


class ReferenceEncoder:
    """One site's encoder. `exact` names the tensors that are not compressed."""

    def __init__(self, compression, exact=()):
        self._compression, self._exact = compression, exact
        self.residual = {}

    def send(self, model, update, diff=False):
        """Returns the values that the broker is expected to decode from `update`."""
        decoded, residual = dict(update), {}
        for name in update.keys() - self._exact:
            base = 0 if diff else _to_float64(model[name])
            values = update[name]
            delta = (_to_float64(values) - base).astype("f4") + self.residual.get(name, 0)
            blocks = encode_blocks(self._compression, delta)
            decoded_delta = np.concatenate(
                [float(scale) * _to_float64(codes) for scale, codes in blocks]
            )
            decoded[name] = _round_to_dtype(base + decoded_delta, values.dtype).reshape(
                values.shape
            )
            residual[name] = delta - (_to_float64(decoded[name]) - base).astype("f4")
        if self._compression == "int8":
            self.residual = residual
        return decoded
