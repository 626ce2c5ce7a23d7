"""Helpers that run Bash scripts, with the installed `textsum` or with the one in this process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def run_shell(script, directory, **environment_variables):
    """Run `script` in `directory`, assert exit code 0, and return the `CompletedProcess`."""
    result = subprocess.run(
        ["bash", "-ec", script],
        cwd=directory,
        env=_ENVIRONMENT | environment_variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


# It reads all of its input first, so the commands of a pipeline run one after another.
_FORWARDING_COMMAND = r"""#!/usr/bin/env bash
set -e
call_directory=$(mktemp -d "$0.XXXXXX")
cat >"$call_directory/stdin"
printf '%s\0' "$@" >"$call_directory/arguments"
echo "$call_directory" >&"$REQUEST_DESCRIPTOR"
read -r -u "$RESPONSE_DESCRIPTOR"
cat "$call_directory/stdout"
"""


def run_shell_in_process(script, textsum, **environment_variables):
    """Run `script` in the working directory, and return its standard output.

    Its calls of `textsum` go to that fixture, which saves an import of torch for each.
    """
    (request_reader, request_writer), (response_reader, response_writer) = os.pipe(), os.pipe()
    with tempfile.TemporaryDirectory() as directory:
        (command_path := Path(directory, "textsum")).write_text(_FORWARDING_COMMAND)
        command_path.chmod(0o755)
        environment = _ENVIRONMENT | environment_variables
        environment |= {
            "PATH": f"{directory}{os.pathsep}{environment['PATH']}",
            "REQUEST_DESCRIPTOR": str(request_writer),
            "RESPONSE_DESCRIPTOR": str(response_reader),
        }
        with (
            subprocess.Popen(
                ["bash", "-ec", script],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                pass_fds=(request_writer, response_reader),
                text=True,
            ) as process,
            os.fdopen(request_reader) as requests,
            os.fdopen(response_writer, "w") as responses,
        ):
            os.close(request_writer), os.close(response_reader)
            for line in requests:
                call_directory = Path(line.rstrip("\n"))
                arguments = (call_directory / "arguments").read_text().split("\0")[:-1]
                result = textsum(*arguments, stdin=(call_directory / "stdin").read_bytes())
                (call_directory / "stdout").write_text(result.stdout)
                print(file=responses, flush=True)
            stdout = process.communicate()[0]
    assert process.returncode == 0
    return stdout
