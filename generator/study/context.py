"""Opens a study in stages, each of which returns a value, before any long computation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..analysis.heatmaps.methods import get_default_method
from ..analysis.network import Network
from ..analysis.scanning.image_cache import ImageCache
from ..analysis.scanning.scanner import Scanner
from ..analysis.scanning.spec import ScanSpec
from ..analysis.tasks.base import Task
from ..cache import load_or_compute
from ..files import compute_digest
from ..hardware import has_bfloat16
from ..inputs.models.sources import ModelSource
from ..settings import Precision, StudySettings
from ..structure.layer_selection import LayerSelection, select_layers
from ..terminal import time_stage
from .data import StudyData, load_data
from .fingerprint import compute_model_fingerprint, compute_model_hash, compute_study_fingerprint
from .model import list_gpus, open_model
from .pipeline import Pipeline, create_preprocessing, resolve_pipeline
from .sources import open_sources


@dataclass(frozen=True)
class StudyKeys:
    model_hash: str
    fingerprint: str  # which users store
    network: str  # for the cache: the model, the device, and how an image's bytes reach them


@dataclass(frozen=True, eq=False)
class StudyContext:
    name: str
    settings: StudySettings
    source: ModelSource
    data: StudyData
    layers: LayerSelection
    pipeline: Pipeline
    network: Network
    precision: Precision  # of the passes over many images
    inputs: ImageCache
    keys: StudyKeys

    @cached_property
    def scanner(self) -> Scanner:
        network, heatmap = self.network, self.layers.heatmap
        spec = ScanSpec(
            network.info.input_shape,
            network.task.target_count,
            self.layers.scanned,
            heatmap,
            get_default_method(network, heatmap),
            self.precision,
        )
        return Scanner(
            spec, network, self.keys.network, self.inputs, self.data.main.labels.ground_truth
        )

    def run_stage[T](self, name: str, key: object, compute: Callable[[], T]) -> T:
        """Times `compute`, and caches its result under `key` and the network's own key."""
        with time_stage(name):
            return load_or_compute(name, (self.keys.network, key), compute)

    def close(self) -> None:
        """Closes the cache's files, which Windows cannot delete while they are open."""
        self.inputs.close()
        if "scanner" in vars(self):
            self.scanner.close()


def open_study(settings: StudySettings, base: Path, **objects: Any) -> StudyContext:
    """`objects` are the optional arguments of `open_sources`."""
    with time_stage("find and hash the inputs"):
        sources = open_sources(settings, base, **objects)
    model = open_model(sources.model, settings, sources.native_size)
    with time_stage("find and hash the inputs"):
        data, task = load_data(settings, base, sources, model)
    layers = select_layers(model.info, task.target_count, settings.layers, settings.heatmap_layer)

    model_hash = compute_model_hash(model, task, can_crop=not sources.has_custom_function)
    model_fingerprint = compute_model_fingerprint(model_hash, model, task)
    model_key = compute_digest(model_fingerprint, list_gpus())
    raw_network = Network(model.info, task, model.get_backend)
    pipeline = resolve_pipeline(settings, sources, data.main, raw_network, model_key)

    preprocessing = create_preprocessing(sources, pipeline.config)
    resize_config = pipeline.resize_config
    images = data.main.images
    preprocessing_digest = preprocessing.compute_digest(resize_config.shape)
    keys = StudyKeys(
        model_hash,
        compute_study_fingerprint(
            model_fingerprint, preprocessing.name, resize_config.resize, images.content_digest
        ),
        compute_digest(
            model_key, preprocessing_digest, pipeline.config, resize_config, images.pixel_range
        ),
    )
    use_bfloat16 = settings.precision == "bfloat16" and not get_bfloat16_skip_reason(task)
    return StudyContext(
        settings.name or ("model" if settings.patches_only else sources.model.name),
        settings,
        sources.model,
        data,
        layers if data.has_images else replace(layers, scanned=[]),
        pipeline,
        Network(model.info, task, lambda: model.get_backend().with_preprocessing(preprocessing)),
        "bfloat16" if use_bfloat16 else "float32",
        ImageCache(images, resize_config),
        keys,
    )


def get_bfloat16_skip_reason(task: Task) -> str | None:
    if not task.supports_bfloat16:
        return "the model's values would change"
    is_supported = not list_gpus() and has_bfloat16()
    return None if is_supported else "convatlas runs it only on a CPU with bfloat16 instructions"
