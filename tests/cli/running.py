"""Run the command in this process, as a user would from a shell."""

import contextlib
import io
import json

from invprob.cli import main


def run(*arguments):
    """The exit status, the standard output and the standard error."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue(), err.getvalue()


def printed(*arguments):
    """The output of a command that must succeed."""
    status, out, err = run(*arguments)
    assert status == 0, err
    return out


def answer(*arguments):
    """The strict JSON of a command that must succeed."""

    def reject(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(printed(*arguments, "--json"), parse_constant=reject)


def refusal(*arguments):
    """The one line of a command that must refuse on purpose."""
    status, out, err = run(*arguments)
    assert status in (1, 2), err or out
    assert not out and err.count("\n") == 1
    return err
