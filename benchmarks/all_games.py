"""Check exactness on every game that ale-py registers: python benchmarks/all_games.py [GAME ...] [--scale 1].

In each game the fused path, the chain of readable wrappers and the reference play in lockstep, and must agree at
every step. Games are cut short so that each run crosses several resets. It needs the `test` extra, and takes some
minutes. The exit status is 1 if anything differs.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import gymnasium

sys.path.insert(0, str(Path(__file__).parents[1]))

from envkit.atari import game_names
from envkit.atari.starts import SAME_START
from tests.atari import references

NO_NOOP = ("Backgammon", "VideoCheckers")  # Both references refuse these games' own action sets.


def checks(game, scale):
    """Yield the name of each check of `game`, and a function that runs it and counts what happened."""

    def cut(frames):
        return {"max_num_frames_per_episode": round(frames * scale)}

    long, short = round(400 * scale), round(120 * scale)
    if game in NO_NOOP:
        for atari in ("deepmind", "gymnasium"):
            twins = references.Twins(game, atari, env_kwargs=cut(400))
            yield f"{atari}, fused against chain only", partial(references.play_twins, twins, long)
    else:
        yield "deepmind", partial(references.play_against_sb3, game, long, **cut(1400))
        yield "gymnasium", partial(references.play_against_gymnasium, game, "gymnasium", long * 2 // 3, **cut(240))
    detour_at = None if game == "MiniatureGolf" else short // 2  # Snapshots refuse that game.
    yield "machado", partial(references.play_against_gymnasium, game, "machado", short, detour_at=detour_at, **cut(400))
    yield "seeded resets", partial(references.play_from_seeds, game, "deepmind", short)
    if gymnasium.spec(f"ALE/{game}-v5").kwargs["game"] in SAME_START:
        yield "restored starts", partial(same_start, game)


def same_start(game):
    assert references.starts_the_same(game), "Take this game out of SAME_START."
    return Counter()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", metavar="GAME", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the steps and the length of a game")
    args = parser.parse_args()
    if unknown := set(args.games) - set(game_names()):
        parser.error(f"unknown games: {', '.join(sorted(unknown))}")
    totals, failures = {}, []
    for game in args.games or game_names():
        failed = len(failures)
        for name, check in checks(game, args.scale):
            try:
                totals.setdefault(name, Counter()).update(check() + Counter(games=1))
            except AssertionError:
                traceback.print_exc()
                failures.append(f"{game} ({name})")
        print(game, "agrees" if len(failures) == failed else "DIFFERS", flush=True)
    for name, seen in totals.items():
        print(f"{name}: {', '.join(f'{count:,} {what}' for what, count in sorted(seen.items()))}")
    print(f"{time.process_time():.0f} CPU-seconds. Differences: {', '.join(failures) or 'none'}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
