"""`python -m benchmarks [NAME...]`: run the named benchmarks, or all, and print their tables."""

import argparse
import importlib
import pkgutil
import tempfile
from pathlib import Path

import benchmarks
from benchmarks.harness.tables import describe_machine

# A long campaign with no comparison, and one whose peer needs an environment of its own.
ONLY_BY_NAME = ("faults", "camera")


def main():
    names = [m.name for m in pkgutil.iter_modules(benchmarks.__path__) if not m.ispkg and not m.name.startswith("_")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure replaycli against its peers.")
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of: {', '.join(names)}; by default, all but faults and camera"
    )
    chosen = parser.parse_args().names or [name for name in names if name not in ONLY_BY_NAME]
    if unknown := [name for name in chosen if name not in names]:
        parser.error(f"there is no benchmark {unknown[0]}; choose from {', '.join(names)}")
    print(describe_machine())
    for name in chosen:
        try:
            module = importlib.import_module(f"benchmarks.{name}")
        except ModuleNotFoundError as error:
            parser.exit(1, f'{name} needs {error.name}: pip install -e ".[bench]"\n')
        print(f"\n## {name}\n\n{module.__doc__.splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory(prefix="replaycli-benchmark-") as folder:
            for table in module.run(Path(folder)):
                print(f"\n{table}", flush=True)


if __name__ == "__main__":
    main()
