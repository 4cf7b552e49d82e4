"""Install the outside libraries that the tests compare with, each into a folder of its own.

    python peers/install.py [NAME ...]

`peers/NAME.txt` pins every package of one peer. Dependencies are not resolved, so no second torch
arrives. The folders are `$LAYER_CONFORMANCE_PEERS/NAME`, by default `.peers/NAME` in the checkout. They
stay out of the environment because they disturb each other: `import megatron.core` fails beside a
Transformer Engine that has no compiled extension. A peer that says `--no-binary` is one sdist, unpacked
whole, because its own tests are wanted.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAMP = "installed-from.txt"


def pip(requirements: Path, *arguments: str | Path) -> None:
    options = ["--quiet", "--disable-pip-version-check", "--no-deps", "-r", requirements]
    if subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=False).returncode:
        sys.exit(f"pip could not install {requirements}")


def install(requirements: Path, folder: Path) -> None:
    wanted = f"# {sysconfig.get_config_var('SOABI')}\n{requirements.read_text()}"
    if (folder / STAMP).is_file():
        if (folder / STAMP).read_text() == wanted:
            return
    elif folder.exists():
        sys.exit(f"{folder} was not made by this script; move it away")
    print(f"installing {requirements.stem} into {folder}", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
        staged = Path(scratch, folder.name)
        if "--no-binary" in wanted:
            pip(requirements, "download", "--dest", scratch)
            (archive,) = Path(scratch).glob("*.tar.gz")
            # Not shutil, whose safe filter came after the Python 3.11.2 of Debian 12.
            subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", scratch], check=True)
            Path(scratch, archive.name.removesuffix(".tar.gz")).rename(staged)
        else:
            pip(requirements, "install", "--target", staged)
        (staged / STAMP).write_text(wanted)
        if folder.exists():
            shutil.rmtree(folder)
        staged.rename(folder)


def main(names: list[str]) -> None:
    known = {path.stem: path for path in sorted(HERE.glob("*.txt"))}
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"there is no peer {unknown[0]!r}; the peers are {', '.join(known)}")
    root = Path(os.environ.get("LAYER_CONFORMANCE_PEERS") or HERE.parent / ".peers")
    for name in names or known:
        install(known[name], root / name)


if __name__ == "__main__":
    main(sys.argv[1:])
