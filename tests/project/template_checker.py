"""Checks the variables and attributes in every branch of the Jinja templates, without rendering.

Types are inferred from annotations, and follow `set`, `for`, includes and macro calls. Where the
type is `Any`, an attribute need only be defined somewhere in the project.
"""

import annotationlib
import ast
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType, NoneType, UnionType
from typing import Any, TypeAliasType, get_args, get_origin

import numpy as np
from helpers import ROOT
from jinja2 import nodes
from jinja2.runtime import LoopContext

# Filters that return some of their input's items, and filters that return one.
SUBSET_FILTERS = {"evenly", "list", "reject", "rejectattr", "reverse", "selectattr", "sort"}
ITEM_FILTERS = {"first", "last", "max", "min"}


@dataclass(frozen=True)
class Function:
    return_type: Any


@dataclass(eq=False)
class Macro:
    node: nodes.Macro
    template: str
    scope: dict[str, Any]


@dataclass(eq=False)
class Namespace:
    """An imported template, or the result of `namespace()`."""

    members: dict[str, Any]


@cache
def list_source_nodes():
    paths = (ROOT / "generator").rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


@cache
def collect_string_literals():
    return {node.value for node in list_source_nodes() if isinstance(node, ast.Constant)}


@cache
def collect_defined_names():
    """The project's class members and dictionary keys, and the members of common types."""
    names = {name for cls in (dict, list, str, np.ndarray) for name in dir(cls)}
    for node in list_source_nodes():
        if isinstance(node, ast.Dict):
            names |= {key.value for key in node.keys if isinstance(key, ast.Constant)}
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    names.add(member.name)
                elif isinstance(member, ast.Assign | ast.AnnAssign):
                    names |= {n.id for n in ast.walk(member) if is_assigned_name(n)}
    return names


def is_assigned_name(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def get_annotations(target):
    """A name that is imported only under `TYPE_CHECKING` stays a `ForwardRef`, treated as `Any`."""
    return annotationlib.get_annotations(target, format=annotationlib.Format.FORWARDREF)


def infer_value_type(value):
    if isinstance(value, property | cached_property):
        getter = value.fget if isinstance(value, property) else value.func
        return get_annotations(getter).get("return", Any)
    if inspect.isfunction(value):
        return Function(get_annotations(value).get("return", Any))
    if isinstance(value, dict) and len(value_types := set(map(type, value.values()))) == 1:
        return dict[Any, *value_types]
    return value if isinstance(value, ModuleType) else Any


def infer_instance_attributes(cls):
    """Types of the `self.name` that `cls` assigns: annotated there, or as `__init__` parameters."""
    attributes, parameters = {}, get_annotations(cls.__init__)
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.AnnAssign(target=ast.Attribute(ast.Name("self"), name)):
                attributes[name] = eval(
                    ast.unparse(node.annotation), vars(sys.modules[cls.__module__])
                )
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                attributes.setdefault(name, parameters.get(name, Any))
    return attributes


@cache
def get_members(cls):
    """Types by attribute name. An abstract class also has the members of its subclasses."""
    members = {}
    for subclass in cls.__subclasses__() if inspect.isabstract(cls) else ():
        members |= dict.fromkeys(get_members(subclass), Any)
    for base in reversed(cls.__mro__):
        members |= {name: infer_value_type(value) for name, value in dict(vars(base)).items()}
        if base.__module__.startswith("convatlas."):
            members |= infer_instance_attributes(base) | get_annotations(base)
    return members


def simplify_type(hint):
    """Expands an alias and drops `None`. Any other union becomes `Any`."""
    if isinstance(hint, TypeAliasType):
        return simplify_type(hint.__value__)
    if get_origin(hint) is UnionType:
        return merge_types(get_args(hint))
    return hint


def merge_types(hints):
    hints = {simplify_type(hint) for hint in hints} - {NoneType}
    if len(hints) > 1 and all(get_origin(hint) in (list, tuple) for hint in hints):
        return list[merge_types(map(get_item_type, hints))]
    return hints.pop() if len(hints) == 1 else Any


def get_item_type(hint, index=None):
    """The type of `value[index]`, or of the items of a loop over `value` if `index` is None."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is tuple:
        is_fixed = isinstance(index, int) and ... not in arguments
        return simplify_type(arguments[index]) if is_fixed else merge_types({*arguments} - {...})
    if isinstance(origin, type) and issubclass(origin, Iterable) and origin is not np.ndarray:
        return simplify_type(
            arguments[-1 if issubclass(origin, Mapping) and index is not None else 0]
        )
    return Any


def get_attribute_type(owner, name):
    """None if `owner` has no attribute `name`."""
    cls = get_origin(owner) or owner
    if isinstance(owner, Namespace):
        return owner.members.get(name)
    if isinstance(owner, ModuleType):
        return Any if hasattr(owner, name) else None
    if cls is dict and get_args(owner):
        key, value = get_args(owner)
        methods = {"get": value, "items": list[tuple[key, value]], "values": list[value]}
        if name in methods:
            return Function(methods[name])
        return value if name in collect_string_literals() | {*dir(dict)} else None
    if isinstance(cls, type) and cls not in (Any, dict, object) and not issubclass(cls, type):
        return get_members(cls).get(name)
    return Any if name in collect_defined_names() else None


class TemplateChecker:
    def __init__(self, environment, expand_include):
        """`expand_include(prefix)` gives a computed include's templates, with their variables."""
        self.environment, self.expand_include = environment, expand_include
        self.globals = {key: infer_value_type(value) for key, value in environment.globals.items()}
        self.errors, self.visited = set(), set()
        self.template = None

    def check_template(self, template, variables):
        """Returns the template's top-level scope."""
        source = self.environment.loader.get_source(self.environment, template)[0]
        scope = self.globals | variables
        self.visited.add(template)
        self.check_body(template, self.environment.parse(source).body, scope)
        return scope

    def check_body(self, template, body, scope):
        outer, self.template = self.template, template
        for node in body:
            self.visit(node, scope)
        self.template = outer

    def check_macro(self, macro, argument_types):
        parameters = {parameter.name: Any for parameter in macro.node.args}
        parameters |= {"caller": Any, "kwargs": Any, "varargs": Any}
        self.check_body(macro.template, macro.node.body, macro.scope | parameters | argument_types)

    def report(self, node, name):
        self.errors.add(f"{self.template}:{node.lineno}: '{name}' is undefined")
        return Any

    def resolve_path(self, node, owner, path):
        for name in path.split("."):
            if name.isdigit():
                owner = get_item_type(owner, int(name))
            else:
                owner = simplify_type(get_attribute_type(owner, name) or self.report(node, name))
        return owner

    def bind(self, target, hint, scope):
        if isinstance(target, nodes.Name):
            scope[target.name] = hint
        elif isinstance(target, nodes.Tuple):
            for index, item in enumerate(target.items):
                self.bind(item, get_item_type(hint, index), scope)
        else:
            self.resolve_path(target, scope.get(target.name, Any), target.attr)

    def visit(self, node, scope):
        """Checks `node`, and returns its type if it is an expression."""
        match node:
            case nodes.Name(name=name):
                return scope.get(name) or self.report(node, name)
            case nodes.Getattr():
                return self.resolve_path(node, self.visit(node.node, scope), node.attr)
            case nodes.Getitem(arg=index):
                owner = self.visit(node.node, scope)
                self.visit(index, scope)
                if isinstance(index, nodes.Slice):
                    return list[get_item_type(owner)]
                return get_item_type(owner, index.value if isinstance(index, nodes.Const) else "")
            case nodes.Tuple():
                return tuple[*(self.visit(item, scope) for item in node.items)]
            case nodes.List():
                return list[merge_types([self.visit(item, scope) for item in node.items])]
            case nodes.Add():
                return merge_types([self.visit(node.left, scope), self.visit(node.right, scope)])
            case nodes.CondExpr():
                self.visit(node.test, scope)
                return merge_types([self.visit(n, scope) for n in (node.expr1, node.expr2) if n])
            case nodes.Call():
                return self.visit_call(node, scope)
            case nodes.Filter() if node.node:
                return self.visit_filter(node, scope)
            case nodes.Assign():
                self.bind(node.target, self.visit(node.node, scope), scope)
            case nodes.AssignBlock():
                self.check_body(self.template, node.body, scope)
                self.bind(node.target, str, scope)
            case nodes.For():
                inner = scope | {"loop": LoopContext}
                self.bind(node.target, get_item_type(self.visit(node.iter, scope)), inner)
                self.check_body(self.template, filter(None, [node.test, *node.body]), inner)
                self.check_body(self.template, node.else_, scope.copy())
            case nodes.Macro():
                scope[node.name] = Macro(node, self.template, scope)
            case nodes.CallBlock():
                self.visit(node.call, scope)
                self.check_macro(Macro(node, self.template, scope), {})
            case nodes.Import():
                scope[node.target] = Namespace(self.check_template(node.template.value, {}))
            case nodes.FromImport():
                module = Namespace(self.check_template(node.template.value, {}))
                for entry in node.names:
                    name, alias = (entry, entry) if isinstance(entry, str) else entry
                    scope[alias] = self.resolve_path(node, module, name)
            case nodes.Include(template=nodes.Const(value=template)):
                self.check_template(template, scope)
            case nodes.Include():
                self.visit(node.template, scope)
                for template, variables in self.expand_include(node.template.nodes[0].value):
                    self.check_template(template, scope | variables)
            case _:
                self.check_body(self.template, node.iter_child_nodes(), scope)
        return Any

    def visit_arguments(self, node, scope):
        self.check_body(self.template, filter(None, [node.dyn_args, node.dyn_kwargs]), scope)
        keywords = {keyword.key: self.visit(keyword.value, scope) for keyword in node.kwargs}
        return [self.visit(argument, scope) for argument in node.args], keywords

    def visit_call(self, node, scope):
        callee = self.visit(node.node, scope)
        positional, keywords = self.visit_arguments(node, scope)
        match callee, node.node:
            case Macro(), _:
                names = [parameter.name for parameter in callee.node.args]
                self.check_macro(callee, dict(zip(names, positional, strict=False)) | keywords)
            case Function(), _:
                return simplify_type(callee.return_type)
            case _, nodes.Name(name="namespace"):
                return Namespace(dict.fromkeys(keywords, Any))
            case _, nodes.Name(name="zip"):
                return list[tuple[*map(get_item_type, positional)]]
        return Any

    def visit_filter(self, node, scope):
        if node.name not in self.environment.filters:
            self.report(node, node.name)
        item_type = get_item_type(self.visit(node.node, scope))
        self.visit_arguments(node, scope)
        paths = [keyword.value for keyword in node.kwargs if keyword.key == "attribute"]
        paths += node.args[:1] if node.name in ("selectattr", "rejectattr", "groupby") else []
        attribute_types = [self.resolve_path(node, item_type, str(path.value)) for path in paths]
        if node.name == "map":
            return list[merge_types(attribute_types)]
        if node.name in SUBSET_FILTERS:
            return list[item_type]
        return item_type if node.name in ITEM_FILTERS else Any
