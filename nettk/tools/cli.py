"""The command line. It exits with 0 for success, 1 for a bad file or a failed check, and 2 for bad usage."""

import argparse
import json
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from .. import storage
from .._version import __version__
from ..interop import export_onnx, import_dlib
from ..interop.dlib_files import is_from_dlib
from ..net import Net, load
from ..tables import printable
from . import info
from .device_check import check

_EXPORTS = {".onnx": export_onnx, ".safetensors": Net.save_weights, ".npz": Net.save_weights, ".h5": Net.save}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nettk", description="Work with nettk's models and checkpoints.")
    parser.add_argument("--version", action="version", version=f"nettk {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose)

    show = command("info", "show a file's layers, multipliers, solvers, step and history")
    show.add_argument("file")
    show.add_argument("--json", action="store_true", help="print it all as JSON")
    command("verify", "check files against their seals, and name any damaged array").add_argument(
        "files", nargs="+", metavar="file"
    )
    command("reseal", "seal a file again after a deliberate edit with h5py or h5repack").add_argument("file")
    export = command("export", "write a file's net in the format that the output's name ends in")
    export.add_argument("file")
    export.add_argument("output", type=_output, help=", ".join(_EXPORTS) + " (the model without its trainer)")
    dlib = export.add_argument_group("for a file from dlib, as in import_dlib")
    dlib.add_argument("--input-shape", type=_shape, metavar="1,28,28")
    dlib.add_argument("--pixels", choices=["uint8", "float"])
    dlib.add_argument("--wiring", metavar="net.xml")
    command("check", "train a small net on each device, and compare it with the NumPy reference")
    return parser


def _output(name: str) -> str:
    if Path(name).suffix.lower() not in _EXPORTS:
        raise argparse.ArgumentTypeError(f"{name!r} must end in one of {', '.join(_EXPORTS)}")
    return name


def _shape(text: str) -> tuple[int, ...]:
    if not (sizes := re.findall("[0-9]+", text)) or not re.fullmatch(r"[0-9x,() ]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be sizes, such as 1,28,28")
    return tuple(map(int, sizes))


def _net(path: str, options: argparse.Namespace) -> Net:
    given = {name: getattr(options, name) for name in ("input_shape", "pixels", "wiring")}
    if is_from_dlib(path):
        return import_dlib(path, **given, device="numpy")
    if any(given.values()):
        raise ValueError(f"{path} is not from dlib, so it takes no --input-shape, --pixels or --wiring")
    return load(path, device="numpy")


def _run(command: str, path: str, options: argparse.Namespace) -> None:
    if command == "info":
        facts = info.facts(path)
        print(json.dumps(facts, indent=1, allow_nan=False) if options.json else info.text(facts))
    elif command == "verify":
        storage.verify(path)
        print(printable(f"{path}: ok"))
    elif command == "reseal":
        storage.reseal(path)
        print(printable(f"{path}: resealed"))
    elif os.path.exists(options.output) and os.path.samefile(path, options.output):
        raise ValueError(f"the export would replace {path} itself; give the output another name")
    else:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")
            _EXPORTS[Path(options.output).suffix.lower()](_net(path, options), options.output)


def _complain(message: str) -> None:
    print(printable(f"nettk: {message}"), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options, status = _parser().parse_args(arguments), 0
    if hasattr(sys.stdout, "reconfigure"):  # a name may be in a script that this terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if options.command == "check":
            return 0 if check() else 1
        for path in options.files if options.command == "verify" else [options.file]:
            try:
                _run(options.command, path, options)
                sys.stdout.flush()
            except BrokenPipeError:  # as with `| head`; Python must not try the pipe again as it exits
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                return 141
            except (OSError, ValueError, ImportError) as error:
                is_about_file = isinstance(error, OSError) and error.filename
                message = f"{error.filename}: {error.strerror}" if is_about_file else str(error)  # type: ignore[union-attr]
                _complain(message)
                status = 1
    except KeyboardInterrupt:
        return 130
    return status
