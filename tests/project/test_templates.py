"""An undefined name in a template fails a test, even in a branch that no test renders."""

import jinja2
import pytest
from template_checker import TemplateChecker

from convatlas.analysis.diagnosis.registry import FINDING_TYPES
from convatlas.publish.comparison import ComparisonPage
from convatlas.publish.pages import create_environment
from convatlas.publish.section import LayerPage, Section
from convatlas.study.results import Study

# The types of the context variables that `write_pages` passes.
SITE_CONTEXT = {"sections": list[Section], "pages": dict[Section, dict[str, str]], "remark": str}
STUDY_CONTEXT = {
    "section": Section,
    "study": Study,
    "versions": dict[str, str],
    "notes": dict[tuple[str, int], str],
    "preface": str,
}
PAGE_CONTEXTS = {
    "404.html.j2": {"title": str},
    "home.md.j2": {
        "title": str,
        "introduction": str,
        "opens_with_verdict": bool,
        "comparisons": list[ComparisonPage],
    },
    "comparison.md.j2": {"page": ComparisonPage},
    "layer.md.j2": STUDY_CONTEXT | {"layer": LayerPage},
}
# Each construct has the placeholder NAME for an attribute of a `Section`.
CONSTRUCTS = [
    "{{ section.NAME }}",
    "{% if section.NAME %}{% endif %}",
    "{% if section.NAME is none %}{% endif %}",
    "{% if section.NAME is not none %}{% endif %}",
    "{% for item in section.NAME %}{% endfor %}",
    "{% for item in sections if item.NAME %}{% endfor %}",
    "{% set value = section.NAME %}{{ value }}",
    "{% macro show(value) %}{{ value.NAME }}{% endmacro %}{{ show(section) }}",
    "{{ 'a' if section.NAME else 'b' }}",
    "{{ section.NAME if true }}",
    "{{ section.NAME or 'b' }}",
    "{{ 'a' ~ section.NAME }}",
    "{{ section.NAME == 'a' }}",
    "{{ section.NAME|length }}",
    "{{ section.NAME|default('b') }}",
    "{{ [section.NAME] }}",
    "{{ sections|selectattr('NAME')|list|length }}",
    "{{ sections|selectattr('NAME', 'eq', 'a')|list|length }}",
    "{{ sections|map(attribute='NAME')|list|length }}",
    "{{ sections|sort(attribute='NAME')|length }}",
    "{{ sections|min(attribute='NAME') }}",
    "{{ sections|sum(attribute='NAME', start=[]) }}",
]


def list_finding_templates(prefix):
    for kind in FINDING_TYPES:
        yield f"{prefix}{kind.kind}.md.j2", {"finding": kind, "findings": list[kind], "kind": kind}


def check_source(source):
    snippets = create_environment().overlay(loader=jinja2.DictLoader({"snippet": source}))
    checker = TemplateChecker(snippets, list_finding_templates)
    checker.check_template("snippet", SITE_CONTEXT | STUDY_CONTEXT)
    return checker.errors


def test_templates_use_only_defined_names():
    checker = TemplateChecker(create_environment(), list_finding_templates)
    templates = checker.environment.list_templates(extensions=["j2"])
    for page in (template for template in templates if "/" not in template):
        checker.check_template(page, SITE_CONTEXT | PAGE_CONTEXTS.get(page, STUDY_CONTEXT))
    assert not checker.errors, "\n".join(sorted(checker.errors))
    assert checker.visited == set(templates)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_checker_reports_misspelt_attribute_in_unrendered_branch(construct):
    source = f"{{% if false %}}{construct}{{% endif %}}"
    assert create_environment().from_string(source.replace("NAME", "layres")).render() == ""
    assert check_source(source.replace("NAME", "layres")) == {"snippet:1: 'layres' is undefined"}
    assert not check_source(source.replace("NAME", "layers"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("{{ section.layers[0].fingerprint }}", "fingerprint"),  # a `Study` has it
        ("{% for item in sections|reverse %}{{ item.study.slug }}{% endfor %}", "slug"),
        ("{{ (study or section).fingerprnit }}", "fingerprnit"),  # on an unknown type
        ("{{ sectoin }}", "sectoin"),
        ("{{ 1|precent }}", "precent"),
    ],
)
def test_checker_reports_undefined_name(source, name):
    assert check_source(source) == {f"snippet:1: '{name}' is undefined"}


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_undefined_attribute_raises_when_rendered(construct):
    section = Section.__new__(Section)
    section.layers = []
    context = {"section": section, "sections": [section]}
    create_environment().from_string(construct.replace("NAME", "layers")).render(context)
    with pytest.raises(jinja2.UndefinedError, match="layres"):
        create_environment().from_string(construct.replace("NAME", "layres")).render(context)
