"""Tree nodes, used only during training. The model stores the rules that are built from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from rulewood.rules.conditions import Condition
from rulewood.utils.array_types import FloatArray


class Split(Protocol):
    """A node's split, from either the exact or the histogram grower."""

    @property
    def gain(self) -> float: ...

    def build_conditions(self) -> tuple[Condition, ...]:
        """Return one condition per child. Exactly one of them holds for every value."""


@dataclass(eq=False, slots=True)
class TreeNode:
    """A leaf, or a split with its children. Nodes hash by identity."""

    counts: FloatArray
    """The sums of its training rows, as `TargetStatistics` defines them."""
    depth: int = 0
    split: Split | None = None
    children: list["TreeNode"] = field(default_factory=list)

    def iter_preorder(self) -> Iterator["TreeNode"]:
        """Yield this node and its descendants, parents first and left to right."""
        stack = [self]
        while stack:
            yield (node := stack.pop())
            stack += reversed(node.children)

    def make_leaf(self) -> None:
        """Remove this node's split and children."""
        self.split, self.children = None, []
