"""The flags and figure handling that the experiment scripts share."""

import argparse
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


class Experiment:
    def __init__(self, description: str | None, name: str, n_chains: int, n_draws: int) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--seed", type=int, default=0)
        parser.add_argument("--chains", type=int, default=n_chains)
        parser.add_argument("--draws", type=int, default=n_draws, help="kept by each chain")
        parser.add_argument("--device", help="cpu or gpu; by default, JAX's choice")
        parser.add_argument("--output", type=Path, default=Path("output") / name, help="folder")
        self.flags = parser.parse_args()
        self.flags.output.mkdir(parents=True, exist_ok=True)

    @property
    def fit_options(self) -> dict[str, Any]:
        return {"seed": self.flags.seed, "devices": self.flags.device}

    @property
    def sample_options(self) -> dict[str, Any]:
        return self.fit_options | {"n_chains": self.flags.chains, "n_draws": self.flags.draws}

    def save(self, figure: Any, name: str) -> None:
        assert isinstance(figure, Figure)
        figure.savefig(self.flags.output / name, dpi=110)
        print(f"Wrote {self.flags.output / name}")

    def report(self, text: str, name: str) -> None:
        (self.flags.output / name).write_text(text + "\n", encoding="utf-8")
        print(text, end="\n\n")
