"""The fault search, on more seeds than CI has time for."""

import argparse
from collections import Counter

from common import at_most

from slurmft.simulation.search import Trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10_000)
    args = parser.parse_args()
    incidents, paged, failed = Counter[str](), 0, 0
    for seed in range(args.first, args.first + args.seeds):
        trial = Trial(seed)
        try:
            incidents.update(incident.kind for incident in trial.run().incidents)
        except Exception as error:
            failed += 1
            print(f"seed {seed}, with {', '.join(trial.kinds)}: {error!r}", flush=True)
        paged += bool(trial.pages)
    print(f"{incidents.total():,} incidents: {dict(incidents.most_common())}")
    print(f"{paged:,} runs stopped for a person on the way")
    at_most("seeds that failed", failed, 0)


if __name__ == "__main__":
    main()
