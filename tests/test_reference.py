"""The reference has every public name and option, and the page of messages matches the code."""

import ast
import re
from pathlib import Path

import ray_syncval

ROOT = Path(__file__).parents[1]
PACKAGE = Path(ray_syncval.__file__).parent
# Read and not imported, as the frameworks take seconds to load.
TREES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}
MESSAGES = (ROOT / "docs/messages.md").read_text()


def nodes(kind, trees=None):
    trees = TREES.values() if trees is None else trees
    return [node for tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def strings(trees=None):
    return [node.value for node in nodes(ast.Constant, trees) if isinstance(node.value, str)]


def in_code_style(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`+([^`]+)`+", text))))


def public_names():
    inits = [tree for path, tree in TREES.items() if path.name == "__init__.py"]
    assigned = nodes(ast.Assign, inits)
    listed = strings([each for each in assigned if ast.unparse(each.targets[0]) == "__all__"])
    return {*ray_syncval.__all__, *listed}


def options_of(definition):
    if isinstance(definition, ast.FunctionDef):
        return {each.arg for each in (*definition.args.args, *definition.args.kwonlyargs)}
    fields = {each.target.id for each in definition.body if isinstance(each, ast.AnnAssign)}
    made = [each for each in definition.body if getattr(each, "name", "") == "__init__"]
    return fields.union(*map(options_of, made))


def test_the_reference_has_every_public_name_and_option():
    names = public_names()
    definitions = [n for tree in TREES.values() for n in tree.body if vars(n).get("name") in names]
    assert {each.name for each in definitions} == names > {"validate", "with_exact_validation"}
    flags = {each for each in strings([TREES[PACKAGE / "__main__.py"]]) if each.startswith("--")}
    wanted = names.union(flags, *map(options_of, definitions)) - {"self", "ranks"}
    found = in_code_style((ROOT / "docs/reference.md").read_text())
    found |= {name for name in in_code_style(MESSAGES) if name.endswith("Error")}
    assert {name for name in wanted - found if not name.startswith("_")} == set()


def test_the_named_warnings_are_those_of_the_code():
    constants = {ast.unparse(each.targets[0]): each.value for each in nodes(ast.Assign)}
    given = []
    for call in nodes(ast.Call):
        function = ast.unparse(call.func).rpartition(".")[2]
        if function in ("warn", "Caveat"):
            given += call.args[:1] if function == "Caveat" else call.args[1:2]
            given += [each.value for each in call.keywords if each.arg == "name"]
    given = [constants.get(ast.unparse(each), each) for each in given]
    names = {each.value for each in given if isinstance(each, ast.Constant)}
    table = MESSAGES.split("\n## ")[1]
    assert names == in_code_style(" ".join(re.findall(r"^\| (.*?) \|", table, re.MULTILINE)))


def test_each_quoted_message_is_in_the_code():
    quotes = re.findall(r'"([^"]+)"', re.sub(r'`"\w+"`', "", MESSAGES))
    text = "\n".join(strings()).lower()
    assert len(quotes) > 20 and [each for each in quotes if each.lower() not in text] == []


def test_each_page_that_the_code_names_exists():
    named = set(re.findall(r"[\w/]+\.md\b", " ".join(strings())))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_is_under_15000_words():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 15_000
