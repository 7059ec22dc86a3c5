"""AlphaZero-style self-play on Connect Four: a tree search that sends its leaves in bursts.

actorbench --config alphazero
"""

import math
from typing import Any

import numpy as np

ROWS, COLUMNS, SIMULATIONS, EXPLORATION = 6, 7, 48, 1.5


class Node:
    """A position, seen by the player to move: 1 is their stone, -1 the other's."""

    def __init__(self, board: np.ndarray, has_lost: bool = False) -> None:
        self.board, self.has_lost = board, has_lost
        self.is_over = has_lost or bool(board.all())
        self.visits, self.score = 0, 0.0  # the score is that of whoever moved here
        self.priors: np.ndarray | None = None
        self.children: dict[int, Node] = {}

    def planes(self) -> np.ndarray:
        return np.stack([self.board == 1, self.board == -1]).astype(np.float32)

    def best_child(self) -> "Node":
        assert self.priors is not None
        priors, boldness = self.priors, EXPLORATION * math.sqrt(self.visits)

        def puct(column: int) -> float:
            child = self.children.get(column)
            visits, score = (child.visits, child.score) if child else (0, 0.0)
            return float(score / max(visits, 1) + boldness * priors[column] / (1 + visits))

        column = max(np.flatnonzero(self.board[-1] == 0).tolist(), key=puct)
        if column not in self.children:
            board, row = self.board.copy(), int(np.count_nonzero(self.board[:, column]))
            board[row, column] = 1
            self.children[column] = Node(-board, wins(board, row, column))
        return self.children[column]


def wins(board: np.ndarray, row: int, column: int) -> bool:
    flipped = board[:, ::-1].diagonal(COLUMNS - 1 - column - row)
    lines = (board[row], board[:, column], board.diagonal(column - row), flipped)
    return any(b"\1\1\1\1" in line.tobytes() for line in lines)


def back_up(path: list[Node], value: float) -> None:
    """`value` is for the player to move at the path's end. It replaces the virtual loss."""
    for node in reversed(path):
        value = -value
        node.score += 1 + value


def search(root: Node, infer: Any) -> None:
    while root.visits < SIMULATIONS:
        leaves: dict[Node, list[list[Node]]] = {}
        for _ in range(infer.max_states):
            path = [root]
            while path[-1].priors is not None:
                path.append(path[-1].best_child())
            for node in path:  # a virtual loss steers the burst's next descent elsewhere
                node.visits, node.score = node.visits + 1, node.score - 1
            if path[-1].is_over:
                back_up(path, -1.0 if path[-1].has_lost else 0.0)
            else:
                leaves.setdefault(path[-1], []).append(path)
        for leaf, (policy, value) in zip(leaves, infer.many(leaf.planes() for leaf in leaves)):
            leaf.priors = policy
            for path in leaves[leaf]:
                back_up(path, float(value))


def play(infer: Any, *, rank: int, seed: int) -> None:
    rng, node = np.random.default_rng(seed), Node(np.zeros((ROWS, COLUMNS), np.int8))
    while not node.is_over:
        search(node, infer)
        children = list(node.children.values()) or [node.best_child()]
        weights = np.array([child.visits + 1e-3 for child in children])
        node = children[rng.choice(len(children), p=weights / weights.sum())]
