"""Gets and prepares the open data of the recipes and tasks in jobs/, and prints its terms.

Run it again to resume. A set that fails does not stop the others.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.open_data.sets import DataSet, make, read_sets
from keblm_ray.errors import InputError, StageError
from keblm_ray.store.addresses import escaped


def make_sets(
    names: list[str], sets: dict[str, DataSet], data: Path, mirror: str | None
) -> list[str]:
    """Makes these sets and those that they need, and returns the names of those that failed."""
    wanted, failed = {*names, *(need for name in names for need in sets[name].needs)}, list[str]()
    for name in filter(wanted.__contains__, sets):
        print(f"\n{name}: {sets[name].about}\nTerms: {sets[name].terms}", flush=True)
        try:
            if missing := [need for need in sets[name].needs if need in failed]:
                raise InputError(f"{name} is made from {', '.join(missing)}.")
            print("Done." if make(name, sets, data, mirror) else "It is there already.")
        except (InputError, StageError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
            failed.append(name)
    return failed


def main() -> None:
    sets = read_sets()
    parser = argparse.ArgumentParser("python -m benchmarks.open_data", description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", metavar="SET", help=f"by default all of {', '.join(sets)}")
    add("--out", type=Path, default=Path("data"))
    add("--mirror", metavar="ADDRESS", help="get https://HOST/PATH from ADDRESS/HOST/PATH")
    add("--addresses", action="store_true", help="only print what a mirror must have")
    options = parser.parse_args()
    if unknown := set(options.sets) - sets.keys():
        parser.error(f"{min(unknown)} is none of the sets: {', '.join(sets)}")
    if options.addresses:
        print(*(address for entry in sets.values() for address in entry.downloads), sep="\n")
        return
    try:
        mirror = options.mirror and escaped(options.mirror)
    except ValueError:
        parser.error("--mirror: give an address such as http://localhost:8000")
    if failed := make_sets(options.sets or list(sets), sets, options.out, mirror):
        sys.exit(f"\nThese failed: {', '.join(failed)}. The others are ready. Run it again.")
    print(f"\nAll is in {options.out}. Each set stays under its makers' terms.")


if __name__ == "__main__":
    main()
