"""Applies one disclosure limit to all the patches-only studies of a site."""

from contextlib import closing
from dataclasses import replace
from itertools import product

import numpy as np

from ..analysis.diagnosis.near_duplicates import group_near_duplicates
from ..analysis.filters.disclosure_limit import DisclosureLedger, PatchSource, select_patches
from ..analysis.filters.galleries import score_patch_coherence
from ..analysis.filters.layer_statistics import LayerStatistics
from ..analysis.neighbours import compute_embedding
from ..analysis.scanning.image_cache import ImageCache
from ..cache import load_or_compute
from ..errors import AtlasError
from ..inputs.images.files import UNREADABLE_DIGEST
from ..inputs.images.resizing import ResizeConfig
from ..terminal import time_stage
from .context import StudyContext
from .scan import ScanResults, compute_scan_key, run_scan

# The same for every study, however its model crops or pads.
THUMBNAIL_CONFIG = ResizeConfig(
    (32, 32, 3), interpolation="bilinear-antialias", allow_jpeg_downscale=True
)


def check_disclosure(contexts: list[StudyContext]) -> None:
    """Raises if one study would publish whole images of another's patches-only set."""
    private = [context for context in contexts if context.settings.patches_only]
    for context, other in product(private, (c for c in contexts if c not in private)):
        published = {*other.data.main.images.digests, *other.data.photo_source.images.digests}
        if published.intersection(context.data.main.images.digests) - {UNREADABLE_DIGEST}:
            raise AtlasError(
                f"The study '{context.name}' has 'patches_only', but '{other.name}' would publish "
                "some of the same images whole. Set it for both, or build two sites."
            )


def limit_disclosure(scans: dict[StudyContext, ScanResults]) -> dict[StudyContext, ScanResults]:
    """The results of the patches-only studies, with only the patches that the site may show."""
    if not (private := {c: scan.layers for c, scan in scans.items() if c.settings.patches_only}):
        return {}
    with time_stage("limit the patches"):
        key = list(map(compute_scan_key, private))
        limited = load_or_compute("disclosure", key, lambda: _select_patches(private))
    return {c: replace(scans[c], layers=x) for c, x in zip(private, limited, strict=True)}


def _select_patches(
    studies: dict[StudyContext, list[LayerStatistics]],
) -> list[list[LayerStatistics]]:
    image_ids, thumbnails = _identify_images(studies)
    tables = {context: run_scan(context) for context in studies}
    sources = [
        PatchSource(
            {x.layer: x.shown for x in layers},
            context.settings.top,
            context.pipeline.resize_config,
            ids,
            tables[context].columns.size.read_all(),
        )
        for (context, layers), ids in zip(studies.items(), image_ids, strict=True)
    ]
    selections = select_patches(sources, DisclosureLedger(group_near_duplicates(thumbnails)))
    limited = []
    for (context, layers), selection in zip(studies.items(), selections, strict=True):
        embedding = compute_embedding(tables[context], context.data.main.images)
        shown = (replace(x, shown=patches) for x, patches in zip(layers, selection, strict=True))
        limited.append([score_patch_coherence(layer, context.inputs, embedding) for layer in shown])
    return limited


def _identify_images(
    studies: dict[StudyContext, list[LayerStatistics]],
) -> tuple[list[np.ndarray], np.ndarray]:
    """Ids by [study, image], for the images with a candidate patch, and each id's thumbnail."""
    ids: dict[str, int] = {}  # by digest
    thumbnails = []
    for context, layers in studies.items():
        images, new_indices = context.data.main.images, []
        for index in np.setdiff1d(np.vstack([x.shown.image for x in layers]), -1).tolist():
            if images.digests[index] not in ids:
                ids[images.digests[index]] = len(ids)
                new_indices.append(index)
        with closing(ImageCache(images, THUMBNAIL_CONFIG)) as inputs:
            thumbnails.append(inputs[np.array(new_indices, int)])
    by_study = [np.array([ids.get(key, -1) for key in c.data.main.images.digests]) for c in studies]
    return by_study, np.vstack(thumbnails)
