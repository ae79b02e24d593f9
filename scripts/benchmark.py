"""Time jaxgmm beside its peers, and print Markdown tables. Run nothing else meanwhile."""

import argparse
import platform

import jax
from benchmarks import (
    convergence,
    core,
    device,
    extras,
    families,
    features,
    modes,
    quality,
    samplers,
    scale,
    survey,
    using,
)
from benchmarks.tools import Settings

from jaxgmm.runtime.threads import cpu_count

SECTIONS = [
    core.gibbs,
    core.em,
    core.whole,
    core.scaling,
    core.faithful,
    families.families,
    extras.errors,
    extras.groups,
    samplers.collapsed,
    samplers.hmc,
    convergence.converged,
    convergence.overlap,
    modes.reliability,
    modes.arrival,
    modes.mixing,
    features.analysis,
    features.tables,
    features.selection,
    features.models,
    features.defaults,
    using.using,
    using.variational,
    quality.quality,
    quality.chosen,
    scale.first,
    scale.missing,
    scale.memory,
    survey.single,
    survey.survey,
    survey.calls,
    survey.growth,
    device.device,
    device.variants,
]


def main() -> None:
    sections = {section.__name__: section for section in SECTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; default: all")
    parser.add_argument("--seed", type=int, default=0, help="draws the data and the extra shapes")
    parser.add_argument("--repeats", type=int, default=3, help="measurements behind each median")
    parser.add_argument("--seconds", type=float, default=1.0, help="length of a steady measurement")
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"unknown sections: {', '.join(sorted(unknown))}")
    settings = Settings(options.seed, options.repeats, options.seconds, options.tiny)
    kind = jax.devices()[0].device_kind
    print(f"{kind}, {cpu_count()} cores, Python {platform.python_version()}, jax {jax.__version__}")
    for name in options.sections or sections:
        sections[name](settings)


if __name__ == "__main__":
    main()
