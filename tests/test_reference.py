"""The docstrings are the API reference. These hold them to the code."""

import ast
import functools
import inspect
import re
import textwrap
from pathlib import Path

from docs.extensions.public_names import LISTING, NAMES, entry
from nvdsl.arch import ARCHITECTURES, FEATURES
from nvdsl.language.target import device_target

PAGES = Path(__file__).parents[1] / "docs" / "reference"


def entries():
    """Each entry's full name, the entry, and its `GPUs:`, which a member has from its class."""
    for whole in map(entry, NAMES):
        yield whole.name, whole, whole.section("GPUs")
        for member in whole.members:
            gpus = member.section("GPUs") or whole.section("GPUs")
            yield f"{whole.name}.{member.name}", member, gpus


def assert_none(faults):
    faults = list(faults)
    assert not faults, "\n" + "\n".join(faults)


def test_each_public_name_is_on_one_page():
    text = "".join(page.read_text("utf-8") for page in PAGES.glob("*.md"))
    assert sorted(" ".join(LISTING.findall(text)).split()) == sorted(NAMES)


def test_each_name_and_member_has_a_docstring():
    # A dataclass or a named tuple that has none is given its signature.
    assert_none(
        f"{name} has no docstring"
        for name, each, _ in entries()
        if not each.doc or each.doc.startswith(name.rpartition(".")[2] + "(")
    )


def test_the_documented_parameters_are_the_real_ones():
    def faults():
        for name, each, _ in entries():
            heads = re.findall(r"^    ([*\w][*\w, ]*):", each.section("Args") or "", re.MULTILINE)
            documented = set(re.findall(r"\w+", " ".join(heads)))
            real = set(each.signature.parameters if each.signature else ())
            yield from (f"{name}: Args lacks {one}" for one in sorted(real - documented))
            yield from (f"{name} has no parameter {one}" for one in sorted(documented - real))

    assert_none(faults())


@functools.cache
def required_features(function):
    """Those that every call asks `device_target` for, here or in what it always calls."""
    if not inspect.isfunction(function) or not function.__module__.startswith("nvdsl.language"):
        return frozenset()
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    found = set()
    for statement in getattr(definition, "body", ()):
        if isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign | ast.Return):
            for call in unconditional_calls(statement):
                callee = function.__globals__.get(getattr(call.func, "id", None))
                if callee is device_target:
                    found |= {getattr(needs, "value", None) for needs in call.args[1:2]}
                elif inspect.isfunction(callee) and callee is not function:
                    found |= required_features(inspect.unwrap(callee))
        elif any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            break
    return frozenset(found & {*FEATURES})


def unconditional_calls(node):
    if isinstance(node, ast.Call):
        yield node
    if not isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from unconditional_calls(child)


def needs_of(each):
    """The features that every use needs, and all those that its own code asks for."""
    if each.kind == "data":
        # An index such as `nv.cluster_idx.x` carries its feature.
        axis = getattr(each.value, "_along", lambda axis: each.value)
        needs = None if each.name.endswith("_dim") else getattr(axis(0), "_needs", None)
        return {needs} - {None}, set()
    function = inspect.unwrap(getattr(each.value, "fget", each.value))
    if not inspect.isfunction(function):
        return set(), set()
    asked = re.findall(r'device_target\(\s*f?".*",\s*"([\w.]+)"', inspect.getsource(function))
    return required_features(function), set(asked)


def chips_with(feature):
    return {
        f"sm_{name[3:].rstrip('af')}" for name, arch in ARCHITECTURES.items() if arch.has(feature)
    }


def chips_named(text):
    """Expands "sm_90 and later" and "All"."""
    chips = [name for name in ARCHITECTURES if name[-1].isdigit()]
    named = set(chips) if text.lstrip().startswith("All") else set()
    for chip, later in re.findall(r"(sm_\d+)[af]?`?(\s+(?:and|or)\s+later)?", text):
        named |= set(chips[chips.index(chip) :] if later else [chip])
    return named


def test_the_gpus_are_those_that_the_code_accepts():
    """The first sentence of `GPUs:` says where it works, and later ones restrict an option."""

    def faults():
        for name, each, gpus in entries():
            gpus = gpus or "All."
            if unknown := set(re.findall(r"sm_\d\w*", gpus)) - {*ARCHITECTURES}:
                yield f"{name}: {unknown} is no target"
                continue
            required, asked = needs_of(each)
            having = set.intersection(chips_named("All"), *map(chips_with, required))
            if required and chips_named(re.split(r"[.;]\s", gpus)[0]) != having:
                yield f"{name} needs {', '.join(required)}, as on {sorted(having)}: {gpus.strip()}"
            for feature in asked - required:
                if (oldest := min(chips_with(feature), key=lambda n: int(n[3:]))) not in gpus:
                    yield f"{name} can need {feature}, and its GPUs do not name {oldest}"

    assert_none(faults())


def test_the_features_are_found_in_the_code():
    """Or the test above would pass with nothing to check. The targets are the PTX manual's."""
    assert needs_of(entry("nv.copy_async"))[0] == {"cp.async"}
    assert needs_of(entry("nv.cluster_idx"))[0] == {"clusters"}
    assert needs_of(entry("nv.tensor_memory"))[0] == {"tcgen05"}
    assert chips_with("wgmma") == chips_named("sm_90a.") != chips_named("sm_90 and later.")
