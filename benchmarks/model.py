"""A built-in model as a convatlas network, a plain Keras model and a saved file for peers."""

from functools import cached_property, partial
from pathlib import Path

import numpy as np

# Must precede the TensorFlow import, whose log output it suppresses.
from convatlas.network.loading.model_loader import load_model

# isort: split
import keras
import tensorflow as tf

from benchmarks.timing import Run, Runner, make_runner
from convatlas.analysis.network import Network
from convatlas.inputs.images.arrays import ArrayImages
from convatlas.inputs.images.discovery import find_image_files
from convatlas.inputs.images.image_set import ImageSet
from convatlas.inputs.images.resizing import ResizeConfig
from convatlas.inputs.models.sources import ModelSource, resolve_model_source
from convatlas.settings import StudySettings
from convatlas.study.context import StudyContext, open_study

FORWARD_PASS = "plain forward pass"
MODEL_TITLES = {
    "cifar10-cnn": "six-layer network",
    "vgg16": "VGG16",
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
}


class BenchmarkModel:
    source: ModelSource
    network: Network
    loader: ResizeConfig

    def __init__(self, name: str, temp_directory: Path) -> None:
        self.title, self._temp_directory = MODEL_TITLES[name], temp_directory
        self.source = resolve_model_source(StudySettings.model_validate({"model": name}), Path())
        self.keras_model = load_model(self.source, trust_code=False)[0]
        self._load_network()

    def _load_network(self) -> None:
        context = self.make_context(
            ArrayImages(np.zeros((1, 32, 32, 3), np.uint8), None, "a blank image")
        )
        self.network, self.loader = context.network, context.pipeline.resize_config

    def make_context(self, images: ImageSet) -> StudyContext:
        settings = StudySettings.model_validate(
            {
                "model": self.source.name,
                "label_order": "from-0" if images.labels is not None else None,
            }
        )
        return open_study(settings, Path(), model=self.source, images=images)

    def load_pixels(self, directory: Path) -> np.ndarray:
        images = find_image_files(directory)
        return images.read_batch(range(len(images)), self.loader).pixels

    def preprocess(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(self.network.backend.preprocess(pixels))

    @cached_property
    def logits_model_path(self) -> str:
        """Path of the saved model, truncated at the logits, which the attributions target."""
        graph = self.network.info.graph
        assert graph
        logits = self.keras_model.get_layer(graph.nodes[graph.logits_node].name).output
        path = self._temp_directory / f"{self.source.name}.keras"
        keras.Model(self.keras_model.input, logits).save(path)
        return str(path)

    def make_forward_runners(self, pixels: np.ndarray) -> dict[str, Runner]:
        """Time the Keras model in a `tf.function` at 0.5x, 1x and 2x the scan's batch size."""
        forward = tf.function(lambda batch: self.keras_model(batch, training=False))
        inputs, base_size = self.preprocess(pixels), self.network.info.scan_batch_size

        def run(batches: list[tf.Tensor]) -> np.ndarray:
            return np.concatenate([forward(batch) for batch in batches])

        runners = {}
        for size in (base_size // 2, base_size, base_size * 2):
            batches = [
                tf.constant(inputs[start : start + size]) for start in range(0, len(inputs), size)
            ]
            runners[f"{FORWARD_PASS} (batches of {size})"] = make_runner(partial(run, batches))
        return runners


def get_fastest_forward(runs: dict[str, Run]) -> dict[str, Run]:
    name = min(
        (name for name in runs if name.startswith(FORWARD_PASS)), key=lambda n: runs[n].seconds
    )
    return {name: runs[name]}
