"""Opens a study's model. With its `ModelInfo` cached, no framework is imported until it runs."""

import importlib.util
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from ..backend import Backend
from ..cache import load_or_compute
from ..inputs.models.inspection import inspect_model_file
from ..inputs.models.sources import ModelSource
from ..settings import StudySettings
from ..structure.model import ModelInfo
from ..terminal import time_stage


@dataclass(frozen=True)
class Model:
    source: ModelSource
    info: ModelInfo
    get_backend: Callable[[], Backend]  # with no preprocessing


def open_model(
    source: ModelSource, settings: StudySettings, native_size: tuple[int, int] | None = None
) -> Model:
    default_size = (source.pretrained_config and source.pretrained_config.size) or native_size
    # `trust_code` is in the key, so that a refusal never depends on what is cached.
    options = (settings.trust_code, settings.size, settings.output, default_size)
    get_backend = cache(lambda: load_backend(source, *options))
    if not source.content_digest:
        return Model(source, get_backend().info, get_backend)
    info = load_or_compute("model", (source.content_digest, options), lambda: get_backend().info)
    return Model(source, info, get_backend)


def load_backend(
    source: ModelSource,
    trust_code: bool,
    size: tuple[int, int] | None,
    output: str | None,
    default_size: tuple[int, int] | None,
) -> Backend:
    """The one place that chooses a backend."""
    if source.kind == "file":
        # An invalid file is rejected before the slow import of TensorFlow.
        assert source.path
        inspect_model_file(source.path, trust_code, bool(source.weights))
    from ..network.loading.backend_factory import create_backend
    from ..network.loading.model_loader import load_model

    with time_stage("load the model"):
        model, loss = load_model(source, trust_code)
        return create_backend(model, size, output, default_size, loss)


def list_gpus() -> list[str]:
    """Devices round differently, so cache keys name them. Without a driver, nothing is imported."""
    has_plugins = sys.platform == "darwin" and importlib.util.find_spec("tensorflow-plugins")
    if not (sys.modules.get("tensorflow") or shutil.which("nvidia-smi") or has_plugins):
        return []
    from ..network import list_gpu_names

    return list_gpu_names()
