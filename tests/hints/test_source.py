"""Every command that the source can print parses. The `cli` fixture checks those that are printed."""

import ast
import re
from pathlib import Path

import pytest

import llama_suffix
from llama_suffix.core import hints

from support.hints import OURS, commands_in, contexts, fault_of

PACKAGE = Path(llama_suffix.__file__).parent
# What the source puts into its strings. Anything else is a value.
FILLED = {"PROGRAM": "invoke", "command": "rebase", "state.command": "rebase"}
# Flags that hints name, of llama-server, git, llama-swap and pip.
OF_OTHERS = re.compile(r"--(spec-.*|no-slots|FLAG|fixup|binary|unidiff-zero|unshallow|tags|watch-config|upgrade)")


@pytest.fixture(scope="module")
def nodes():
    trees = {path: ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    return [(f"{path.relative_to(PACKAGE)}", node) for path, tree in trees.items() for node in ast.walk(tree)]


def text_of(node):
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    if isinstance(node, ast.FormattedValue):
        return FILLED.get(ast.unparse(node.value), "" if isinstance(node.value, ast.BinOp) else "value")
    return "".join(map(text_of, node.values)) if isinstance(node, ast.JoinedStr) else ""


def calls_of(nodes, *names):
    return [(file, node) for file, node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in names]


def flags_of(call):
    """Only their names are known."""
    return {f"--{each.arg.strip('_').replace('_', '-')}" for each in call.keywords if each.arg}


def flags_by_command():
    return {each.name: {*each.flags.keys(), *each.inverse_flags, "--dry", "--help"} for each in contexts()}


def test_commands_that_are_written_out_parse(nodes):
    texts = [(file, text_of(node)) for file, node in nodes if isinstance(node, ast.JoinedStr)]
    texts += [(file, text_of(node)) for file, node in nodes if text_of(node).count("`llama-suffix ")]
    templates = [(file, text_of(node)) for file, node in nodes if "`{command} " in text_of(node)]
    texts += [(file, text.replace("{command}", "invoke rebase")) for file, text in templates]
    found = [(file, argv) for file, text in texts if "`" in text for argv in commands_in(text) if argv[0] in OURS]
    assert len(found) > 40
    assert [(file, argv, fault_of(argv)) for file, argv in found if fault_of(argv)] == []


def test_commands_that_are_put_together_have_those_flags(nodes):
    known, calls = flags_by_command(), calls_of(nodes, "typed", "with_same_setup")
    named = [(file, name, call) for file, call in calls if call.args and (name := text_of(call.args[0])) in known]
    assert len(named) > 15
    literal = [text_of(call.args[0]) for _, call in calls if call.args and isinstance(call.args[0], ast.Constant)]
    assert set(literal) <= set(known)
    assert [(file, name) for file, name, call in named if flags_of(call) - known[name]] == []


def test_hints_name_no_flag_that_does_not_exist(nodes):
    known = set().union(*flags_by_command().values())
    named = [(file, flag) for file, call in calls_of(nodes, "again", "hints.again") for flag in flags_of(call)]
    for file, call in calls_of(nodes, "Failure"):
        for hint in call.args[1:]:
            named += [(file, flag) for each in ast.walk(hint) for flag in re.findall(r"--\w[\w-]*", text_of(each))]
    assert len(named) > 50
    assert [(file, flag) for file, flag in named if flag not in known and not OF_OTHERS.fullmatch(flag)] == []


def test_no_hint_leaves_the_user_to_remember_a_command(nodes):
    vague = re.compile(r"same options|Run (it|this) again with|[Rr]un the same")
    assert [(file, text_of(node)) for file, node in nodes if vague.search(text_of(node))] == []


@pytest.mark.parametrize("command", ["rebase --onto", "rebase --onto TAG", "gate --official", "prove"])
def test_the_check_finds_what_cannot_be_run(command):
    [argv] = commands_in(f"Run `invoke {command}`.")
    assert fault_of(argv)


def test_a_command_with_a_key_is_described_by_what_changes_in_it():
    with hints.running(hints.Invocation("bench", {"fresh": True}, had_keys=True)):
        assert hints.again(fresh=False, setup=None, launches=8) == "it again with --launches 8 and without --fresh"


def test_what_a_user_gave_comes_back_as_it_was():
    given = {"model": "my model's.gguf", "flags": "-c 8192", "arm": ["a=-t $X", "b"], "fresh": True}
    with hints.running(hints.Invocation("bench", given)):
        [argv] = commands_in(hints.again(fresh=False, launches=8))
    arms = ["--arm", "a=-t $X", "--arm", "b"]
    expected = ["invoke", "bench", "--model", "my model's.gguf", "--flags=-c 8192", *arms, "--launches", "8"]
    assert (argv, fault_of(argv)) == (expected, None)
