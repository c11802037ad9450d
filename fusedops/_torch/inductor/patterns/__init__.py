"""Finds our ops written in plain PyTorch, in an ATen graph. A match must give eager's bits."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import Graph, Node

from .. import Rewrite
from .affine import match_affine
from .chain import match_chain
from .decomposed import match_quantized_decomposed
from .graph import Emitter, dtype_of, same_layout, source_line


def _rewrite_at(root: Node) -> Rewrite | None:
    for matcher in (match_quantized_decomposed, match_affine, match_chain):
        if match := matcher(root):
            emit = Emitter(root)
            replacement = match.build(emit)
            if dtype_of(replacement) != dtype_of(root) or not same_layout(replacement, root):
                emit.discard()
                continue
            names = tuple(str(node.target) for node in match.nodes)
            op = next(str(node.target) for node in emit.added if "fusedops." in str(node.target))
            name = op.split(".")[1] if op.startswith("fusedops.") else "fuse"
            rewrite = Rewrite(name, names, source_line(root))
            root.replace_all_uses_with(replacement)
            for node in reversed(match.nodes):
                if not node.users:
                    root.graph.erase_node(node)
            return rewrite
    return None


def rewrite_graph(graph: Graph, report: Callable[[Rewrite], object] | None) -> None:
    # From the end, so that the longest match wins.
    rewrites = [
        rewrite
        for node in list(reversed(graph.nodes))
        if node.users and (rewrite := _rewrite_at(node))
    ]
    if report:
        for rewrite in reversed(rewrites):
            report(rewrite)
