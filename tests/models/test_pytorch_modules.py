"""Compares the results for PyTorch modules and datasets with PyTorch's."""

import copy
import importlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROOT,
    find_code_blocks,
    make_colour_images,
    make_colour_model,
    read_study,
    run_cli_process,
    save_class_directories,
)
from model_reference import open_context

import convatlas
from convatlas.inputs.models.sources import ModelSource, resolve_model_source
from convatlas.settings import StudySettings
from convatlas.study.context import open_study

REQUIRED_MODULES = [
    "torch",
    "torchvision",
    "torchvision.transforms.v2",
    "timm",
    "safetensors.torch",
    "onnxscript",
]
torch, torchvision, v2, timm, safetensors, _ = map(
    importlib.import_module if os.environ.get("REQUIRE_TOOLS") else pytest.importorskip,
    REQUIRED_MODULES,
)
nn, data, T = torch.nn, torch.utils.data, torchvision.transforms
pytestmark = pytest.mark.slow

IMAGENET_NORMALIZE = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CROP_TRANSFORMS = [T.Resize(20), T.CenterCrop(16), T.ToTensor(), IMAGENET_NORMALIZE]
TRANSFORMS = {
    "cropped": CROP_TRANSFORMS,
    "custom normalisation": [
        T.Resize((16, 16)),
        T.ToTensor(),
        T.Normalize((0.4, 0.5, 0.3), (0.2, 0.3, 0.1)),
    ],
    "grey": [T.Grayscale(), T.Resize((16, 16)), T.ToTensor(), T.Normalize(0.5, 0.5)],
    "nested": [T.Compose(CROP_TRANSFORMS[:2]), T.ToTensor()],
    "v2": [v2.Resize((16, 16)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
}


def build_module(channels=3):
    torch.manual_seed(0)
    body = nn.Conv2d(channels, 6, 3), nn.BatchNorm2d(6), nn.SiLU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU()
    return nn.Sequential(*body, nn.Flatten(), nn.Dropout(), nn.Linear(6 * 6 * 6, 3))


@pytest.fixture
def make_dataset(tmp_path):
    root = save_class_directories(tmp_path / "images", *make_colour_images(3, (24, 30)))
    return lambda transforms, **options: torchvision.datasets.ImageFolder(
        root, T.Compose(transforms), **options
    )


def assert_matches_pytorch(module, images, dataset, model=None, **settings):
    predictions = convatlas.analyse(model or module, images, **settings).predictions
    with torch.no_grad():
        probabilities = (
            copy.deepcopy(module).eval()(torch.stack([x for x, _ in dataset])).softmax(1)
        )
    np.testing.assert_allclose(predictions["probability"], probabilities.max(1).values, rtol=1e-3)
    return predictions


@pytest.mark.parametrize("name", TRANSFORMS)
def test_preprocessing_matches_image_folder_transform(make_dataset, name):
    dataset = make_dataset(TRANSFORMS[name])
    predictions = assert_matches_pytorch(build_module(len(dataset[0][0])), dataset, dataset)
    assert list(predictions["label"]) == [dataset.classes[label] for label in dataset.targets]


def test_respects_subset_and_sampler(make_dataset):
    subset = data.Subset(make_dataset(CROP_TRANSFORMS), [8, 1, 4, 6])
    loader = data.DataLoader(subset, 2, sampler=data.SubsetRandomSampler([0, 2]))
    predictions = assert_matches_pytorch(build_module(), loader, data.Subset(subset, [0, 2]))
    assert list(predictions["image"]) == ["red/008.png", "green/004.png"]


def test_applies_target_transform_to_labels(make_dataset):
    dataset = make_dataset(CROP_TRANSFORMS, target_transform=lambda label: 2 - label)
    predictions = assert_matches_pytorch(build_module(), dataset, dataset)
    assert list(predictions["label"]) == [f"class {label}" for _, label in dataset]


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, data.DataLoader])
def test_accepts_tensor_dataset_and_data_loader(make_dataset, wrap):
    inputs, labels = next(iter(data.DataLoader(make_dataset(CROP_TRANSFORMS), 9)))
    dataset = data.TensorDataset(inputs, labels)
    assert_matches_pytorch(build_module(), wrap(dataset), dataset)


@pytest.mark.parametrize("transform", [T.RandomHorizontalFlip(), IMAGENET_NORMALIZE])
def test_rejects_unsupported_transform(make_dataset, transform):
    with pytest.raises(convatlas.AtlasError, match=f"{type(transform).__name__} transform cannot"):
        convatlas.analyse(build_module(), make_dataset([*CROP_TRANSFORMS, transform]))


def test_does_not_mutate_module(make_dataset, tmp_path):
    module = build_module().double()
    before = copy.deepcopy(module.state_dict())
    assert convatlas.report(module, make_dataset(CROP_TRANSFORMS), tmp_path / "atlas").is_file()
    assert all(layer.training for layer in module.modules())
    assert all(parameter.grad is None for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_code_in_checkpoint_error_message_runs(project, cli):
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "net.pth")
    lines = cli("report", "net.pth", "images", fails=True).message.split("\n\n")[1:3]
    code = "\n".join(line[4:] for line in "\n".join(lines).splitlines())
    preamble = (
        "import torchvision\nMyNetwork = lambda: torchvision.models.squeezenet1_1(num_classes=3)"
    )
    Path("net.py").write_text(f"{preamble}\n{code}")
    options = "--preprocess torch --size 64 --layers features.3 --label-order keras"
    cli("report", "net.py:load", "images", *options.split())
    assert [layer["name"] for layer in read_study()["layers"]] == ["features.3", "features.12"]


def test_documented_example_runs(project):
    (example,) = find_code_blocks(ROOT / "docs" / "pytorch-and-onnx.md", "py")
    head = nn.AdaptiveAvgPool2d(5), nn.Flatten(), nn.Linear(150, 3)
    nn.init.zeros_(head[-1].weight)  # or its predictions may match another label order by chance
    exec(example, {"model": nn.Sequential(*build_module()[:5], *head)})
    assert len(read_study()["images"]) == 24


def test_timm_custom_normalization_matches_pytorch(make_dataset, tmp_path):
    name, weights = "dpn68.mx_in1k", tmp_path / "weights.safetensors"
    module = timm.create_model(name)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], module)
    safetensors.save_model(module, weights)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    dataset = make_dataset(transform.transforms)
    assert_matches_pytorch(
        module, dataset.root, dataset, model=f"timm:{name}", weights=str(weights)
    )


def test_timm_provides_preprocessing_and_class_names(hub, shared_data):
    predictions = convatlas.analyse(
        "timm:resnet18.a1_in1k", shared_data / "imagenet-sample"
    ).predictions
    assert (
        np.mean(np.equal(predictions["label"], predictions["predicted"])) == 0.776
    )  # timm's accuracy
    assert predictions["label"][0] == "tench"


@pytest.mark.parametrize("is_named", [False, True])
def test_timm_backbone_has_no_head(is_named, make_dataset, tmp_path):
    name, weights = "resnet10t", tmp_path / "weights.safetensors"
    if is_named:
        name = "convnextv2_atto.fcmae"  # published without a classifier
    module = timm.create_model(name, num_classes=0)
    safetensors.save_model(module, weights)
    model, settings = (f"timm:{name}", {"weights": str(weights)}) if is_named else (module, {})
    context = open_context(model, *make_colour_images(2, (32, 32)), size=64, **settings)
    assert context.network.task.kind == "none"


def test_timm_clip_embedding_is_not_a_classifier(tmp_path):
    (weights := tmp_path / "weights.safetensors").touch()
    sources = {
        name: resolve_model_source(StudySettings(model=f"timm:{name}", weights=weights), Path())
        for name in ("resnet50_clip.openai", "resnet50.a1_in1k", "convnext_tiny.fb_in22k")
    }
    assert [source.pretrained_config.is_classifier for source in sources.values()] == [
        False,
        True,
        True,
    ]


def test_rejects_timm_model_missing_from_hub():
    with pytest.raises(convatlas.AtlasError, match="legacy_seresnet18 is not on the hub"):
        convatlas.analyse("timm:legacy_seresnet18", make_colour_images()[0])


def test_layers_command_prints_no_warnings(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef load(): return torch.nn.Conv2d(3, 4, 3)")
    result = run_cli_process("layers", "net.py:load", "--size", "16", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_timm_squash_mode_resizes_then_crops(make_dataset, tmp_path):
    name, weights = "tf_efficientnetv2_b3.in21k_ft_in1k", tmp_path / "weights.safetensors"
    weights.touch()
    config = timm.models.get_pretrained_cfg(name).to_dict()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config))
    dataset = make_dataset(transform.transforms)
    published = resolve_model_source(
        StudySettings(model=f"timm:{name}", weights=weights), Path()
    ).pretrained_config
    # Only preprocessing is tested, so a small model with the same input size suffices.
    source = ModelSource(
        "object", name, name, target=make_colour_model((240, 240)), pretrained_config=published
    )
    settings = StudySettings(model="model", images=dataset.root)
    context = open_study(settings, Path(), model=source)
    pixels = context.data.main.images.read_batch([0], context.pipeline.resize_config).pixels
    inputs = context.network.backend.preprocess(pixels)
    np.testing.assert_allclose(inputs[0], dataset[0][0].permute(1, 2, 0), atol=1e-5)

    source.pretrained_config = replace(published, resize=None)
    with pytest.raises(convatlas.AtlasError, match=r"added border.*resize="):
        open_study(settings, Path(), model=source)
