"""Hub models match reference values from PyTorch, timm and pytorch-grad-cam."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from helpers import read_study
from model_reference import load_classifier
from PIL import Image
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from convatlas.analysis.heatmaps.attribution import create_contexts
from convatlas.analysis.heatmaps.gradients import Gradients
from convatlas.analysis.heatmaps.methods import METHODS
from convatlas.analysis.scanning.reduction import compile_reduction
from convatlas.analysis.scanning.spec import ScanSpec
from convatlas.errors import AtlasError
from convatlas.inputs.models.hub import HUB_MODELS, download_hub_file
from convatlas.inputs.models.sources import resolve_model_source
from convatlas.network.loading.model_loader import load_model
from convatlas.settings import StudySettings
from convatlas.structure.layer_selection import select_heatmap_layer
from convatlas.structure.layers import HeatmapLayer
from convatlas.study.compute import compute_studies
from convatlas.study.context import open_study

pytestmark = pytest.mark.usefixtures("hub")
CAM_METHODS = ("gradcam", "gradcam_plus_plus", "hirescam", "layercam")


@pytest.mark.parametrize("name", ["vgg16", "resnet18", "resnet50"])
@pytest.mark.slow
def test_logits_and_maps_match_pytorch(shared_data, name):
    reference = np.load(shared_data / "reference" / "values.npz")
    files = [shared_data / "reference" / f"{Path(image).stem}.png" for image in reference["images"]]
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
    source = resolve_model_source(StudySettings(model=name), Path())
    network = load_classifier(load_model(source, False)[0], source.pretrained_config.preprocess)
    layer = select_heatmap_layer(network.info, network.task.target_count, None)
    gradients = Gradients(network, [layer], top_k=1)
    contexts = [context for (context,) in create_contexts(gradients, pixels)]

    def compute_maps(method):
        return np.array([METHODS[method].compute(context)[0] for context in contexts])

    logits = np.array([context.logits for context in contexts])
    np.testing.assert_allclose(logits, reference[f"{name}_logits"], atol=1e-3)
    means = reference[f"{name}_mean_activation"]
    np.testing.assert_allclose(compute_maps("mean_activation"), means, atol=1e-3)
    for method in CAM_METHODS:
        for actual, expected in zip(
            compute_maps(method), reference[f"{name}_{method}"], strict=True
        ):
            assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.999, method


@pytest.mark.slow
def test_resnet18_accuracy_matches_pytorch(shared_data):
    settings = StudySettings(
        model="resnet18", images=".", labels="labels.csv", layers="layer4.1", photos="none"
    )
    (study,), _ = compute_studies([open_study(settings, shared_data / "imagenet-sample")], [])
    assert study.predictions.accuracy == 0.776  # with timm's own transform
    assert study.names[340] == "zebra"


@pytest.mark.slow
@pytest.mark.skipif(not IsMklEnabled(), reason="only oneDNN's kernels keep state")
def test_resnet18_scan_is_thread_safe():
    """Without the lock, about 1% of calls return wrong logits."""
    model = load_model(resolve_model_source(StudySettings(model="resnet18"), Path()), False)[0]
    network = load_classifier(model)
    layers = [layer for layer in network.info.layers if layer.output_name.endswith(".out")]
    heatmap = HeatmapLayer((layers[-1],))
    spec = ScanSpec((224, 224, 3), network.task.target_count, layers, heatmap, "gradcam", "float32")
    reduce_batch = compile_reduction(network, spec, spec.precision)
    labels, thresholds = np.zeros(1, np.int32), spec.thresholds[None]
    no_samples = np.zeros(0, np.int32), np.zeros(0)
    batches = np.random.default_rng(0).integers(0, 3, (4, 1, 224, 224, 3)).astype(np.float32)

    def compute_logits(index):
        return reduce_batch(batches[index % 4], labels, thresholds, *no_samples).logits

    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(compute_logits, range(600)))
    np.testing.assert_allclose(actual, [model(batch).numpy() for batch in batches] * 150, atol=1e-3)


def test_rejects_weights_of_another_model(tmp_path):
    (tmp_path / "other.safetensors").write_bytes(b"not tensors")
    source = resolve_model_source(
        StudySettings(model="resnet18", weights="other.safetensors"), tmp_path
    )
    with pytest.raises(AtlasError, match="is not timm's resnet18 checkpoint"):
        load_model(source, False)[0]


@pytest.mark.parametrize("name", HUB_MODELS)
def test_crop_and_interpolation_match_pretrained_cfg(name):
    model = HUB_MODELS[name]
    config = json.loads(
        download_hub_file(model.repository, model.revision, "config.json", "").read_bytes()
    )
    published = config["pretrained_cfg"]
    assert model.crop_pct == published["crop_pct"]
    assert model.interpolation == f"{published['interpolation']}-antialias"


def test_local_weights_need_no_hub(project, cli, monkeypatch):
    def fail_download(*_, **__):
        raise ConnectionError("Name or service not known")

    weights = resolve_model_source(StudySettings(model="resnet18"), Path()).path
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    command = ("report", "resnet18", "images/red/016.png", "--layers", "layer4.1")
    assert "Name or service not known" in cli(*command, fails=True).message
    assert "class names could not be downloaded" in cli(*command, "--weights", weights).err
    assert read_study()["model"]["head"] == "softmax"
