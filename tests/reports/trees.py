import json


def write_run(folder, returns, env_id, rank=0, length=10):
    folder.mkdir(parents=True, exist_ok=True)
    rows = "".join(f"{r},{length},{i + rank / 10}\n" for i, r in enumerate(returns))
    (folder / f"{rank}.monitor.csv").write_text(f"#{json.dumps({'t_start': 0, 'env_id': env_id})}\nr,l,t\n{rows}")


def write_tree(root, scores):
    """From {"METHOD/GAME": each seed's score}. Every run plays ten bad games, then ten with its score."""
    for name, seeds in scores.items():
        for seed, score in enumerate(seeds):
            write_run(root / name / str(seed), [-99] * 10 + [score] * 10, f"ALE/{name.rpartition('/')[2]}-v5")
    return root
