"""The build pipeline: settings -> contexts -> studies -> report.json, images and pages."""

from dataclasses import replace
from pathlib import Path

from ..cache import prune_cache
from ..errors import AtlasError
from ..inputs.models.sources import resolve_model_source
from ..publish.assets import write_assets
from ..publish.comparison import ComparisonPage, share_sprite_sheets
from ..publish.export import write_export_data
from ..publish.notes import read_notes
from ..publish.output_directory import (
    ZIP_NAME,
    choose_table_name,
    stage_build,
    validate_output_directory,
)
from ..publish.pages import HomePage, write_pages
from ..publish.prediction_table import build_prediction_columns, write_predictions
from ..publish.report import write_report
from ..publish.section import Section, make_slugs
from ..publish.site import build_html, warn_if_too_large, write_zip
from ..publish.user_markdown import read_user_markdown
from ..settings import AtlasSettings, StudySettings, resolve_path
from ..study.comparison import resolve_pair
from ..study.compute import compute_studies
from ..study.context import StudyContext, open_study
from ..study.disclosure import check_disclosure
from ..study.training import train_model
from ..terminal import log_message, time_stage
from .gate import enforce_gate, validate_kinds
from .summary import log_summary

RESERVED_DIRECTORIES = ("assets", "search", "templates")  # MkDocs excludes templates/


def build_atlas(
    atlas: AtlasSettings,
    base_directory: Path,
    output_directory: Path,
    *,
    make_zip: bool = False,
    contexts: list[StudyContext] | None = None,
    notice: str | None = None,
    is_comparison: bool = False,
) -> Path:
    """Build the site and return its index page. `contexts` are studies that are already loaded.

    `is_comparison` compares the two studies, even if their names are equal, and returns that page.
    """
    validate_output_directory(output_directory, make_zip)
    validate_kinds(atlas.fail_on, bool(atlas.compare or is_comparison))
    introduction = (
        read_user_markdown(atlas.introduction, base_directory) if atlas.introduction else None
    )
    if contexts is None:
        for study in atlas.study:
            _train_if_missing(study, base_directory)
        contexts = [open_study(study, base_directory) for study in atlas.study]
    if is_comparison and contexts[0].name == contexts[1].name:
        contexts = [replace(contexts[0], name="old"), replace(contexts[1], name="new")]
    names = [context.name for context in contexts]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise AtlasError(f"Two studies are named '{duplicates[0]}'. Give each a unique 'name'.")
    pairs = [resolve_pair(pair, contexts) for pair in ([names] if is_comparison else atlas.compare)]
    check_disclosure(contexts)
    notes = [
        read_notes(c.settings, c.data.base, c.network.info, c.layers.scanned) for c in contexts
    ]

    with stage_build(output_directory) as staging:
        sections, comparisons = _compute_sections(contexts, pairs, atlas.verdict)
        studies = [section.study for section in sections]
        for section, context in zip(sections, contexts, strict=True):
            directory = staging / "site_src" / section.slug
            write_assets(section, context.inputs, context.data.photo_source.images, directory)
        with time_stage("write report.json"):
            write_report(studies, [c.report_entry for c in comparisons], staging / "report.json")
            tables = {
                s.name: build_prediction_columns(
                    s.images.names, s.images.labels, s.predictions, s.findings
                )
                for s in studies
                if s.predictions
            }
            if tables:
                write_predictions(tables, staging / choose_table_name(output_directory))
            write_export_data(sections, staging)
        with time_stage("write the pages"):
            title = atlas.title or f"Inside {' and '.join(s.model_title for s in sections[:3])}"
            write_pages(
                sections,
                comparisons,
                notes,
                HomePage(title, introduction, notice, atlas.verdict),
                staging,
            )
        with time_stage("build the HTML"):
            build_html(staging)
        warn_if_too_large(staging / "site")
        if make_zip:
            write_zip(staging / "site", staging / ZIP_NAME)
    for context in contexts:
        context.close()
    prune_cache()
    page = output_directory / "site" / (comparisons[0].slug if is_comparison else "") / "index.html"
    enforce_gate(atlas.fail_on, studies, comparisons, page)
    return page


def _train_if_missing(study: StudySettings, base_directory: Path) -> None:
    if not study.train:
        return
    model_path = resolve_path(study.model, base_directory)
    if not model_path.exists():
        log_message(f"Training {study.model}; later builds load it.")
        train_model(study.train, base_directory, model_path)
    elif record := resolve_model_source(study, base_directory).training_record:
        requested = study.train
        trained = (record["recipe"], record["seed"], len(record["history"]))
        if trained != (requested.recipe, requested.seed, requested.epochs or trained[2]):
            raise AtlasError(
                f"{study.model} was trained with settings that differ from [study.train]. "
                "Move the file to retrain, or set 'model' to another path."
            )


def _compute_sections(
    contexts: list[StudyContext], pairs: list[list[StudyContext]], with_verdict: bool
) -> tuple[list[Section], list[ComparisonPage]]:
    """Compute the studies and their comparisons, and assign each a directory of the site."""
    for notice in dict.fromkeys(notice for c in contexts for notice in c.data.file_notices):
        log_message(notice)
    pending, comparisons = compute_studies(contexts, pairs)
    studies = []
    for study in pending:
        studies.append(study)
        log_summary(study, with_verdict)

    comparison_slugs = [f"comparison-{i + 1}" if i else "comparison" for i in range(len(pairs))]
    study_slugs = make_slugs(
        [context.name for context in contexts], [*RESERVED_DIRECTORIES, *comparison_slugs]
    )
    sections = dict(zip(contexts, map(Section, studies, study_slugs, strict=True), strict=True))
    share_sprite_sheets(list(dict.fromkeys(sections[c] for pair in pairs for c in pair)))
    section_pairs = [[sections[s] for s in pair] for pair in pairs]
    pages = list(map(ComparisonPage, comparisons, section_pairs, comparison_slugs, strict=True))
    for page in pages:
        log_message("\n".join([f"{page.title}:", *page.summary_lines]))
    return list(sections.values()), pages
