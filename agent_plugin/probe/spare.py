"""Runs a warm spare, which imports torch, touches no GPU, and waits to become a worker."""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this file's folder, whose modules must not hide others

import builtins
import contextlib
import importlib
import json
import os
import runpy
import socket
import types


def wait_for_orders() -> list[str]:
    with socket.socket(fileno=int(os.environ.pop("ELASTICBOARD_SPARE"))) as line:
        go, outputs, _, _ = socket.recv_fds(line, 1, 2)
        if not go:
            os._exit(0)
        orders = json.load(line.makefile())
    for number, descriptor in enumerate(outputs, start=1):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.update(orders["env"])
    if (probe := sys.modules.get("_elasticboard_probe")) and probe.current:
        probe.current.claim()
    return orders["argv"]


def run(argv: list[str]) -> None:
    # A __main__ of its own that stays: runpy's is torn down before pickling at exit can find it.
    main = types.ModuleType("__main__")
    main.__builtins__ = builtins  # type: ignore[attr-defined]
    sys.modules["_elasticboard_spare"], sys.modules["__main__"] = sys.modules["__main__"], main
    importlib.invalidate_caches()
    if argv[0] == "-m":
        sys.argv = ["-m", *argv[2:]]
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(argv[1])  # type: ignore[attr-defined]
    else:
        sys.argv = argv
        main.__file__ = os.path.abspath(argv[0])
        sys.path.insert(0, os.path.dirname(os.path.realpath(argv[0])))
        with open(main.__file__, "rb") as script:
            code = compile(script.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, main.__dict__)


if __name__ == "__main__":
    importlib.import_module("torch")
    with contextlib.suppress(ImportError):  # the first optimizer imports it, which takes as long as torch
        importlib.import_module("torch._dynamo")
    run(wait_for_orders())
