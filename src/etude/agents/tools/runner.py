"""Runs one program of the model's. Its text is sent to another Python, where Etude is absent."""

import ast
import contextlib
import linecache
import os
import site
import sys
import traceback
import types

NAME = "<program>"
_NOBODY = 65534


def confine(user: int, limits: dict[str, int]) -> None:
    """Become `user`, unless that is 0, and set limits that can't be raised again."""
    import resource

    if user:
        os.setgroups([])
        try:
            os.setgid(user)
        except OSError:  # a container may have only the first 65,536 ids
            os.setgid(user := _NOBODY)
        os.setuid(user)
    for name, most in limits.items():
        with contextlib.suppress(ValueError):  # it is lower already, or macOS lacks it
            resource.setrlimit(getattr(resource, name), (most, most))


def receive(size: int) -> str:
    """Read the program without a buffer, as the rest of the stream is its input."""
    data = b""
    while len(data) < size and (piece := os.read(0, size - len(data))):
        data += piece
    return data.decode()


def run(code: str) -> None:
    """Print the value of a final expression, and only the program's own part of a traceback."""
    site.setquit()
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    linecache.cache[NAME] = (len(code), None, code.splitlines(keepends=True), NAME)
    try:
        tree, last = ast.parse(code, NAME), None
        if tree.body and isinstance(final := tree.body[-1], ast.Expr):
            last = compile(ast.Expression(final.value), NAME, "eval")
            tree.body.pop()
        exec(compile(tree, NAME, "exec"), vars(main))
        if last and (value := eval(last, vars(main))) is not None:
            print(repr(value))
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == NAME]
        lines = [f"line {frame.lineno}: {frame.line}\n" for frame in frames[-3:]]
        sys.stderr.write("".join(lines + traceback.format_exception_only(type(error), error)))
        sys.exit(1)
