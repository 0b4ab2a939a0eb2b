"""Recorded compilations of our own programs, and covan's answers for them.

    python -m tests.replay.recording record NAME PROGRAM [--target h100] [--devices N]
    python -m tests.replay.recording accept

`accept` rewrites the answers, so that `git diff` shows what a change did to them.
"""

import argparse
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import covan_jax as covan
import hlo
from tests.commands import ROOT

RECORDINGS = Path(__file__).parent / "recordings"
ANSWERS = Path(__file__).parent / "answers"
NAMES = sorted(path.name.removesuffix(".tar.xz") for path in RECORDINGS.glob("*.tar.xz"))

_INSTALLED = re.compile(r'/[^"\s]*/lib/python3[.\d]*/')


def record(name, program, options):
    with TemporaryDirectory() as folder:
        command = [sys.executable, "covan_jax/capture", program, folder, *options]
        subprocess.run(command, cwd=ROOT, check=True)
        files = [stage.path for stage in hlo.open_dump(folder).stages]
        with tarfile.open(RECORDINGS / f"{name}.tar.xz", "w:xz", preset=9) as archive:
            for file in [*files, Path(folder, "capture.json")]:
                text = _INSTALLED.sub("/usr/lib/python3/", file.read_text())
                content = text.replace(str(ROOT), "/project").encode()
                member = tarfile.TarInfo(file.name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def unpack(name, folder):
    with tarfile.open(RECORDINGS / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def answer(provenance):
    """A line for each instruction that does something, and one for each equation."""
    data, lines = provenance.to_dict(), []
    for instruction, row in zip(provenance.tables.instructions, data["instructions"]):
        if instruction.role not in ("applied", "plumbing"):
            facts = {key: row[key] for key in ("origins", "same_value", "caused_by") if row[key]}
            listed = [f"{key}={','.join(map(str, values))}" for key, values in facts.items()]
            lines.append(" ".join([row["id"], row["evidence"], row["created_by"] or "-", *listed]))
    for row in data["equations"]:
        lines.append(f"{row['id']} {row['primitive']} {row['fate']} {row['pass'] or '-'}")
    return "\n".join(lines) + "\n"


def accept():
    for name in NAMES:
        with TemporaryDirectory() as folder:
            (ANSWERS / f"{name}.txt").write_text(answer(covan.analyze(unpack(name, folder))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("accept")
    recorder = commands.add_parser("record")
    recorder.add_argument("name")
    recorder.add_argument("program")
    known, others = parser.parse_known_args()
    if known.command == "record":
        record(known.name, known.program, others)
    else:
        accept()
