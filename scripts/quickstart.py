"""Sample many chains on Old Faithful, print the result and draw the predictive density."""

import argparse
from pathlib import Path

import numpy as np

import jaxgmm as gm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path("output"), help="folder for the picture"
    )
    folder = parser.parse_args().output
    path = Path(__file__).parents[1] / "tests" / "data" / "faithful.csv"
    x = np.genfromtxt(path, delimiter=",", names=True)

    print(gm.fit(x, 2), end="\n\n")
    post = gm.sample(x, 2, n_chains=64)
    print(post.summary())

    ax = gm.plot.density(post, x)
    ax.set(title="Old Faithful", xlabel="eruption (minutes)", ylabel="wait for the next (minutes)")
    folder.mkdir(parents=True, exist_ok=True)
    ax.figure.savefig(folder / "faithful.png", dpi=130)
    print(f"\nWrote {folder / 'faithful.png'}")


if __name__ == "__main__":
    main()
