"""Rules of the core's design that a reviewer would otherwise have to check by eye."""

import ast
from pathlib import Path
from unittest import mock

import pytest
import torch

import zeropp
from zeropp import torch_private

SOURCE = Path(zeropp.__file__).parent
TREES = {
    str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_of_torch():
    parameter = torch.nn.Parameter(torch.ones(1))
    samples = [
        parameter,
        parameter.untyped_storage(),
        torch.nn.Module(),
        torch.optim.SGD([parameter]),
    ]
    samples += [torch.distributed.ProcessGroup, torch.autograd.Variable]
    return {name for sample in samples for name in dir(sample) if is_private(name)}


def private_uses(tree, names):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in ("torch", "dist", "nn") or (
                node.attr in names and owner not in ("self", "cls")
            ):
                yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield ".".join(parts)


def test_every_private_call_of_torch_is_in_one_file():
    names = private_names_of_torch()
    found = {path: uses for path, tree in TREES.items() if (uses := [*private_uses(tree, names)])}
    assert len(found.pop("torch_private.py")) > 15
    assert found == {}


@pytest.mark.parametrize(
    ("owner", "name", "changed"),
    [
        (torch._C, "_storage_Use_Count", lambda pointer: 7),
        (torch._C, "_current_graph_task_id", lambda: -1),
        (torch_private, "storage_id", None),
    ],
)
def test_a_torch_whose_internals_changed_is_refused(owner, name, changed):
    torch_private.self_check.__wrapped__()
    with (
        mock.patch.object(owner, name, changed),
        pytest.raises(zeropp.ZeroppError, match="has changed"),
    ):
        torch_private.self_check.__wrapped__()


def files_that(predicate):
    return {path for path, tree in TREES.items() if any(map(predicate, ast.walk(tree)))}


def test_only_the_runtime_changes_phase():
    def sets_phase(node):
        return isinstance(node, ast.Attribute) and (node.attr, type(node.ctx)) == (
            "phase",
            ast.Store,
        )

    assert files_that(sets_phase) == {"training/runtime.py"}


def test_nothing_below_the_runtime_knows_it():
    def imports_runtime(node):
        return isinstance(node, ast.ImportFrom) and node.module == "zeropp.training.runtime"

    in_training = {path for path in files_that(imports_runtime) if path.startswith("training/")}
    assert in_training == {
        f"training/{name}.py"
        for name in ("hooks", "packed_hooks", "saved_tensors", "weight_access")
    }


def test_one_file_detects_edits():
    def hashes_weights(node):
        return isinstance(node, ast.Attribute) and node.attr == "fingerprint"

    assert files_that(hashes_weights) == {"state/edits.py"}
