"""The bookkeeping of the KV cache: a radix tree with one slot for each distinct (parent, token) pair.

A sequence holds the node at which its path ends, and with it all above. Adding a token takes constant time, and
following a prompt compares whole arrays, so no Python loop runs over a context.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from ramet.model.attention import Indices, common_length


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """An unbranched stretch of tokens."""

    parent: "Node | None"
    tokens: "array[int]"
    slots: "array[int]"
    children: dict[int, "Node"] = field(default_factory=dict)
    users: int = 0
    """The sequences that end here, and the children that are in use."""

    @property
    def is_private(self) -> bool:
        """Whether it grows in place, as the end of one sequence that nothing else continues."""
        return self.users == 1 and not self.children

    def path(self) -> Indices:
        """The slots from the root to its end."""
        parts = []
        node = self
        while node.parent is not None:
            parts.append(node.slots)
            node = node.parent
        return np.concatenate(parts[::-1])


class PrefixCache:
    """Hands out at most `capacity` slots.

    A node that nobody uses stays findable until its slots are needed. It becomes idle after its children do, so the
    one that has been idle longest is always a leaf.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        """One more than the highest slot handed out."""
        self._root = Node(None, array("q"), array("q"), users=1)
        self._idle: OrderedDict[Node, None] = OrderedDict()
        self._idle_slots = 0

    @property
    def available(self) -> int:
        return self.capacity - self.size + self._idle_slots

    def follow(self, tokens: "array[int]") -> tuple[Node, int]:
        """Hold the longest prefix of the tokens that has slots. Returns its node and its length."""
        node, length = self._root, 0
        node.users += 1
        while length < len(tokens) and tokens[length] in node.children:
            child = node.children[tokens[length]]
            matched = common_length(np.asarray(child.tokens), np.asarray(tokens)[length:])
            node = self._descend(node, child, matched)
            length += matched
        return node, length

    def step(self, node: Node, token: int) -> Node:
        """Move a hold on by one token, whether or not that has a slot yet. One must be `available`."""
        if node.is_private and self.size < self.capacity:  # As for nearly every token.
            node.tokens.append(token)
            node.slots.append(self.size)
            self.size += 1
            return node
        child = node.children.get(token)
        if child is not None:
            return self._descend(node, child, 1)
        return self.extend(node, array("q", (token,)))

    def extend(self, node: Node, tokens: "array[int]") -> Node:
        """Move a hold on by tokens that no child begins with. As many slots must be `available`."""
        slots = self._take(len(tokens))
        if node.is_private:
            node.tokens += tokens
            node.slots += slots
            return node
        # The holder leaves `node`, whose count now stands for the child.
        child = node.children[tokens[0]] = Node(node, tokens, slots, users=1)
        return child

    def release(self, node: Node) -> None:
        node.users -= 1
        while not node.users and node.parent is not None:
            self._idle[node] = None
            self._idle_slots += len(node.slots)
            node = node.parent
            node.users -= 1

    def _descend(self, node: Node, child: Node, length: int) -> Node:
        """Move a hold from `node` to `length` tokens into its child."""
        is_idle = not child.users
        if length < len(child.tokens):
            # The child keeps the end, so that those who hold it still do.
            head = node.children[child.tokens[0]] = Node(node, child.tokens[:length], child.slots[:length])
            del child.tokens[:length], child.slots[:length]
            head.children[child.tokens[0]] = child
            head.users = int(not is_idle)
            child.parent = head
            child = head
        elif is_idle:
            del self._idle[child]
        if is_idle:
            self._idle_slots -= length
        else:
            node.users -= 1
        child.users += 1
        return child

    def _take(self, count: int) -> "array[int]":
        fresh = min(count, self.capacity - self.size)
        slots = array("q", range(self.size, self.size + fresh))
        self.size += fresh
        while len(slots) < count:
            oldest = next(iter(self._idle))
            taken = min(count - len(slots), len(oldest.slots))
            if taken == len(oldest.slots) and oldest.parent is not None:
                del self._idle[oldest], oldest.parent.children[oldest.tokens[0]]
            slots += oldest.slots[-taken:]
            del oldest.tokens[-taken:], oldest.slots[-taken:]
            self._idle_slots -= taken
        return slots
