"""Renders the Markdown pages and mkdocs.yml."""

import html
import shutil
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import yaml
from markupsafe import Markup

from ..analysis.comparison import filters as filter_matching
from ..analysis.diagnosis.registry import FINDING_TYPES
from ..analysis.filters.galleries import select_class_galleries
from ..analysis.heatmaps import faithfulness
from ..analysis.heatmaps.methods import METHODS
from ..analysis.heatmaps.stages import sample_evenly
from ..drawing.diagram import (
    build_diagram_rows,
    build_receptive_field_panels,
    trace_receptive_field,
)
from ..inputs.preprocessing import PREPROCESS_PRESETS
from ..study.results import VERDICT_LENGTH
from ..terminal import log_message
from .comparison import ComparisonPage
from .notes import Notes
from .photo_figures import get_stage_path
from .report import get_versions
from .section import Section
from .user_markdown import UserMarkdown
from .views.script import encode_script

TEMPLATE_DIRECTORY = Path(str(files("convatlas.templates")))
STATIC_DIRECTORY = Path(str(files("convatlas.site_src")))
# Characters with special meaning in HTML or Markdown.
ENTITIES = {ord(character): f"&#{ord(character)};" for character in "&<>\"'`*_[]{}|\\#!~\n\r"}


class _EagerUndefined(jinja2.StrictUndefined):
    """Raises at the lookup of a missing attribute, which `is none` and `default` would hide."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self._undefined_name, str) and not isinstance(kwargs.get("obj"), dict | None):
            self._fail_with_undefined_error()


def _escape_value(value: object) -> Markup:
    """Escapes `value` for both Markdown and HTML, unless it is `Markup`."""
    return value if isinstance(value, Markup) else Markup(str(value).translate(ENTITIES))


def _format_percent(fraction: float, digits: int = 0) -> str:
    """Never rounds a `fraction` strictly between 0 and 1 to 0% or 100%."""
    resolution = 10**-digits / 100
    if 0 < fraction < resolution / 2:
        return f"under {resolution:.{digits}%}"
    return (
        f"over {1 - resolution:.{digits}%}"
        if 1 - resolution / 2 < fraction < 1
        else f"{fraction:.{digits}%}"
    )


def create_environment() -> jinja2.Environment:
    env = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORY),
        autoescape=True,
        finalize=_escape_value,
        undefined=_EagerUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    env.filters |= {
        "format_percent": _format_percent,
        "format_score": lambda score, task, digits=0: (
            _format_percent(np.clip(score, 1e-9, 1 - 1e-9), digits)
            if task.has_classes
            else f"{score:.4g}"
        ),
        "sample_evenly": sample_evenly,
        "format_integer": "{:,}".format,
        "format_float": "{:.3g}".format,
        "format_shape": lambda sides: " × ".join(f"{round(float(side), 1):g}" for side in sides),
        "pluralize": lambda count, singular, plural=None: (
            f"{count:,} {singular if count == 1 else plural or singular + 's'}"
        ),
    }
    env.globals |= {
        "np": np,
        "zip": zip,
        "METHODS": METHODS,
        "BASELINES": faithfulness.BASELINES,
        "PREPROCESS_PRESETS": PREPROCESS_PRESETS,
        "trace_receptive_field": trace_receptive_field,
        "build_diagram_rows": build_diagram_rows,
        "build_receptive_field_panels": build_receptive_field_panels,
        "get_stage_path": get_stage_path,
        "select_class_galleries": select_class_galleries,
        "FINDING_TYPES": {kind.kind: kind for kind in FINDING_TYPES},
        "filter_matching": filter_matching,
        "VERDICT_LENGTH": VERDICT_LENGTH,
        "MIN_FAITHFULNESS_IMAGES": faithfulness.MIN_IMAGES,
    }
    return env


def list_study_pages(section: Section) -> dict[str, str]:
    """Titles by page name; each has a template of that name."""
    study = section.study
    candidates = {
        "looks": ("Where the network looks", study.has_user_photos),
        "learns": ("What the filters learn", section.layers),
        "findings": ("Findings", section.layers),
        "images": ("Images", study.details),
        "photos": ("Photos", study.has_user_photos),
        "trust": ("Heat-map faithfulness", study.extras.faithfulness),
        "classes": ("Classes", section.classes),
        "architecture": ("Architecture", True),
        "about": ("How this was made", True),
    }
    return {name: title for name, (title, applies) in candidates.items() if applies}


@dataclass
class HomePage:
    title: str
    introduction: UserMarkdown | None
    remark: str | None
    opens_with_verdict: bool


def write_pages(
    sections: list[Section],
    comparisons: list[ComparisonPage],
    notes: list[Notes],
    home: HomePage,
    output_directory: Path,
) -> None:
    docs_directory, templates = output_directory / "site_src", create_environment()
    shutil.copytree(
        STATIC_DIRECTORY,
        docs_directory / "assets",
        ignore=shutil.ignore_patterns("__*", "*.d.ts"),
        copy_function=shutil.copyfile,
    )
    pages = {section: list_study_pages(section) for section in sections}

    search_entries = [
        {"slug": s.slug, "name": s.study.name, "pages": list(pages[s])} for s in sections
    ]
    name, content = encode_script("studies", search_entries)
    (docs_directory / "assets" / Path(name).name).write_bytes(content)

    def render(template: str, path: str, **context: Any) -> str:
        text = templates.get_template(f"{template}.md.j2").render(
            {"sections": sections, "pages": pages, "remark": home.remark} | context
        )
        (docs_directory / f"{path}.md").write_text(text, encoding="utf-8")
        return f"{path}.md"

    not_found_page = templates.get_template("404.html.j2").render(title=home.title)
    (docs_directory / "404.html").write_text(not_found_page, encoding="utf-8")

    introduction = home.introduction and home.introduction.render_html(docs_directory)
    # The theme does not escape titles.
    nav: list[dict[str, Any]] = [
        {
            "Home": render(
                "home",
                "index",
                title=home.title,
                introduction=introduction,
                opens_with_verdict=home.opens_with_verdict,
                comparisons=comparisons,
            )
        }
    ]
    for page in comparisons:
        name, content = encode_script("comparison", page.view_data)
        (docs_directory / page.slug / name).parent.mkdir(parents=True)
        (docs_directory / page.slug / name).write_bytes(content)
        nav.append({html.escape(page.title): render("comparison", f"{page.slug}/index", page=page)})
    for section, study_notes in zip(sections, notes, strict=True):
        study = section.study
        if study_notes.by_filter and study_notes.fingerprint not in (None, study.fingerprint):
            log_message(
                f"The notes are omitted: notes_for is '{study_notes.fingerprint}', "
                f"but the study's fingerprint is '{study.fingerprint}'."
            )
            study_notes = Notes()
        context = {
            "section": section,
            "study": study,
            "versions": get_versions(),
            "notes": {
                key: Markup().join(
                    note.render_html(docs_directory / section.slug) for note in texts
                )
                for key, texts in study_notes.by_filter.items()
            },
            "preface": study_notes.preface
            and study_notes.preface.render_html(docs_directory / section.slug),
        }
        entries: list[dict[str, Any]] = [
            {heading: render(name, f"{section.slug}/{name}", **context)}
            for name, heading in pages[section].items()
        ]
        layers = [
            {
                html.escape(layer.name): render(
                    "layer", f"{section.slug}/{layer.page}", layer=layer, **context
                )
            }
            for layer in section.layers
        ]
        entries[-1:-1] = [{"Layers": layers}] if layers else []
        nav += [{html.escape(section.study.name): entries}] if len(sections) > 1 else entries

    config = yaml.safe_load((TEMPLATE_DIRECTORY / "mkdocs.yml").read_bytes())
    config = {"site_name": html.escape(home.title), **config, "nav": nav}
    (output_directory / "mkdocs.yml").write_text(
        yaml.safe_dump(config, sort_keys=False), encoding="utf-8"
    )
