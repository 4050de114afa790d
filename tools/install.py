"""Prepares the running environment for work on this checkout, without building it.

With no argument, installs what building and importing tinyflux need, and puts the checkout on the
path. Otherwise installs the extras that the arguments name.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).resolve().parent.parent


def main(extras: list[str]) -> None:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    if extras:
        wanted = [name for extra in extras for name in project["optional-dependencies"][extra]]
    else:
        wanted = config["build-system"]["requires"] + project["dependencies"]
        Path(sysconfig.get_path("purelib"), "tinyflux.pth").write_text(f"{ROOT}\n")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *wanted], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
