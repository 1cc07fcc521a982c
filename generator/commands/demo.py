"""`convatlas demo`: both articles from bundled data. No other command substitutes a model."""

from pathlib import Path

from ..inputs.models.hub import DownloadError, load_imagenet_classes
from ..inputs.models.sources import resolve_model_source
from ..settings import AtlasSettings, StudySettings
from ..terminal import log_message
from .building import build_atlas

EXTRAS_BUDGET_MINUTES = 0.2


def build_demo(output_directory: Path, images: str | None, offline: bool, make_zip: bool) -> Path:
    heatmap_study = StudySettings(
        name="VGG16", model="vgg16", photos="demo:photos", heatmap_layer="block5_pool", alpha=0.8
    )
    fallback_reason = "--offline was given" if offline else _find_download_error(heatmap_study)
    notice = None
    if fallback_reason:
        notice = (
            f"The bundled network makes the heat maps in place of VGG16, because {fallback_reason}."
        )
        log_message(notice)
        heatmap_study = StudySettings(
            name="Heat maps", model="cifar10-cnn", photos="demo:photos", alpha=0.8
        )
    filter_study = StudySettings(
        name="Six-layer network",
        model="cifar10-cnn",
        images=images or "demo:tiles",
        extras=True,
        budget=EXTRAS_BUDGET_MINUTES,
    )
    atlas = AtlasSettings(
        title="What convolutional networks see", verdict=False, study=[heatmap_study, filter_study]
    )
    return build_atlas(atlas, Path(), output_directory, make_zip=make_zip, notice=notice)


def _find_download_error(study: StudySettings) -> str | None:
    """Return why the model or its class names cannot be downloaded, or None."""
    try:
        resolve_model_source(study, Path())
        load_imagenet_classes()
    except DownloadError:
        return "the Hugging Face hub could not be reached"
    return None
