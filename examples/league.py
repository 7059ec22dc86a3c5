"""Learn tic-tac-toe by self-play: the newest network plays its earlier selves, on one server.

python examples/league.py
"""

import multiprocessing
import random
from typing import Any

import numpy as np
import torch
from torch import nn

import bench

WORKERS, GENERATIONS, UPDATES, GAMES = 4, 6, 25, 100  # updates a generation, and games an update
LINES = np.array([*np.arange(9).reshape(3, 3), *np.arange(9).reshape(3, 3).T, [0, 4, 8], [2, 4, 6]])


class Player(nn.Module):
    """A board has 1 for the player's own marks, -1 for the other's, and 0 where it is free."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(9, 128), nn.ReLU(), nn.Linear(128, 9))

    def policy(self, boards: torch.Tensor) -> torch.distributions.Categorical:
        logits = self.layers(boards).masked_fill(boards != 0, -1e9)
        return torch.distributions.Categorical(logits=logits, validate_args=False)

    def forward(self, boards: torch.Tensor) -> torch.Tensor:
        """What the server runs: a move for each board."""
        return self.policy(boards).sample()


def play(newest: Any, generations: Any, games: Any) -> None:
    """A worker. It has no network of its own, and sends each game to the learner."""
    while True:
        rival = random.randrange(generations.value)
        players = {1: newest, -1: newest.using(f"generation {rival}")}
        board, side, winner, moves = np.zeros(9, np.float32), random.choice([1, -1]), 0, []
        while not (winner or board.all()):
            move = players[side](board * side)
            if side == 1:
                moves.append((board.copy(), move))
            board[move] = side
            winner = side if (board[LINES] == side).all(1).any() else 0
            side = -side
        games.put((rival, winner, moves))


def learn(player: Player, optimizer: torch.optim.Optimizer, played: list[Any]) -> None:
    """REINFORCE: make the moves of the games that it won more likely."""
    rows = [(board, move, winner) for _, winner, moves in played for board, move in moves]
    boards, moves, winners = (torch.from_numpy(np.array(column)) for column in zip(*rows))
    advantages = winners - winners.float().mean()
    optimizer.zero_grad()
    (-advantages * player.policy(boards).log_prob(moves)).mean().backward()
    optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    player = Player()
    optimizer = torch.optim.Adam(player.parameters(), lr=5e-3)
    generations = multiprocessing.Value("i", 1)
    games: Any = multiprocessing.Queue(WORKERS)  # short, so that games stay fresh
    with bench.Server(model=player, example=np.zeros(9, np.float32)) as server:
        server.add("generation 0", player)  # a copy, which later updates leave alone
        for _ in range(WORKERS):
            args = (server.client(), generations, games)
            multiprocessing.Process(target=play, args=args, daemon=True).start()
        for generation in range(1, GENERATIONS + 1):
            against_first = []
            for _ in range(UPDATES):
                played = [games.get(timeout=60) for _ in range(GAMES)]
                learn(player, optimizer, played)
                server.update(player)
                against_first += [winner for rival, winner, _ in played if rival == 0]
            server.add(f"generation {generation}", player)
            generations.value += 1
            won, lost = (against_first.count(winner) / len(against_first) for winner in (1, -1))
            print(f"generation {generation} won {won:.0%} and lost {lost:.0%} against generation 0")
        for worker in multiprocessing.active_children():
            worker.terminate()


if __name__ == "__main__":
    main()
