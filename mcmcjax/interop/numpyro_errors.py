"""Errors from NumPyro and JAX, with the site or the line of the model that caused them."""

import contextlib
import linecache
import traceback
from collections.abc import Iterator

_LIBRARIES = ("mcmcjax", "numpyro", "jax", "numpy", "scipy", "pandas", "contextlib")


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Add a site's name to the error that NumPyro or JAX raises for it."""
    try:
        yield
    except Exception as error:
        _add_to_message(error, f"This is at the site {name!r}.")
        raise


@contextlib.contextmanager
def quoting_the_statement() -> Iterator[None]:
    """A distribution fails before its site has a name, so the message quotes the model's line."""
    try:
        yield
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        lines = traceback.extract_tb(error.__traceback__)
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
        own = [line for line, name in zip(lines, packages, strict=True) if name not in _LIBRARIES]
        if own and packages[-1] != "mcmcjax":
            _add_to_message(error, f"This is at: {_statement(own[-1])}")
        raise


def _statement(line: traceback.FrameSummary) -> str:
    """The line, from the `sample(` before it if the call is spread over several."""
    last = line.lineno or 0
    before = [linecache.getline(line.filename, n).strip() for n in range(last - 3, last + 1)]
    for start in reversed(range(len(before))):
        text = " ".join(before[start:])
        opened = " ".join(before[start:-1])
        if "sample(" in before[start] and (not opened or opened.count("(") > opened.count(")")):
            return text
    return before[-1] or f"{line.filename}, line {last}"


def _add_to_message(error: Exception, sentence: str) -> None:
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error} {sentence}",)
    else:
        error.add_note(sentence)
