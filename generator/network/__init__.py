"""The only package that imports TensorFlow. Import it lazily, on a cache miss."""

import logging
import os
import sys

from ..terminal import time_stage

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise TensorFlow reserves all of a GPU's memory at its first use.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ["KERAS_BACKEND"] = "tensorflow"

# The native libraries log to descriptor 2 as they load, before they read any log level.
with time_stage("import TensorFlow"), open(os.devnull, "w") as _sink:  # noqa: PTH123
    sys.stderr.flush()
    _stderr = os.dup(2)
    os.dup2(_sink.fileno(), 2)
    try:
        import tensorflow

        tensorflow.config.list_physical_devices()
    finally:
        os.dup2(_stderr, 2)
        os.close(_stderr)

# TF32 on a GPU keeps only ten mantissa bits, which would change near-tied predictions.
tensorflow.config.experimental.enable_tensor_float_32_execution(False)

for _name in ("tensorflow", "absl"):
    logging.getLogger(_name).setLevel(logging.ERROR)


def list_gpu_names() -> list[str]:
    details = tensorflow.config.experimental.get_device_details
    gpus = tensorflow.config.get_visible_devices("GPU")
    return [details(gpu).get("device_name", gpu.name) for gpu in gpus]
