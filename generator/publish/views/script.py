"""Encodes data as classic scripts, since a file:// page cannot use `fetch` or modules."""

import base64
import json
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type Json = dict[str, Any]
SIGNIFICANT_DIGITS = 7  # full float32 precision, so that only the display rounds


def encode_script(name: str, data: object) -> tuple[str, bytes]:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return f"data/{name}.js", f"receive({text});\n".encode()


def round_values(values: ArrayLike) -> Any:
    values = np.nan_to_num(np.asarray(values, np.float64), neginf=0)
    magnitude = np.floor(np.log10(np.abs(values), where=values != 0, out=np.zeros_like(values)))
    scale = 10.0 ** np.clip(SIGNIFICANT_DIGITS - 1 - magnitude, 0, 22)
    return (np.round(values * scale) / scale).tolist()


def encode_uint8(normalized: np.ndarray) -> str:
    return base64.b64encode((255 * normalized).round().astype(np.uint8).tobytes()).decode()
