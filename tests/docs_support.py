"""Running the examples of a page of the manual, as a reader would."""

import contextlib
import io
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from live_support import free_port
from support import serving

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
_SERVE = re.compile(r"^((?:\w+=\S+ )*)coldrank serve (.*)\n", re.M)


def _text(page, section):
    """The page, or what lies under one of its headings, subsections included."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if section is None:
        return text
    prose = _BLOCK.sub(lambda block: " " * len(block[0]), text)  # a comment in a block is no heading
    heading = re.search(rf"^(#+) {re.escape(section)}$", prose, re.M)
    assert heading, f"{page} has no heading {section!r}"
    following = re.compile(rf"^#{{1,{len(heading[1])}}} ", re.M).search(prose, heading.end())
    return text[heading.end() : following.start() if following else None]


def blocks(page, language, section=None):
    """The code of the page's blocks in one language."""
    return [code for own, code in _BLOCK.findall(_text(page, section)) if own == language]


def follow(page, clone, instead=None):
    """Types the page's `sh` blocks into one shell, as they are written. Returns what each printed.

    `clone` is an empty folder, which gets only the `.venv` that `make` would have made. A free port stands for 8000.
    `instead` maps a block to the commands that replace it.
    """
    (clone / ".venv/bin").mkdir(parents=True)
    (clone / ".venv/bin/activate").write_text(f"PATH={shlex.quote(str(Path(sys.executable).parent))}:$PATH")
    port = free_port()
    script = "printf '\\0'\n".join((instead or {}).get(code, code) for code in blocks(page, "sh"))
    script = script.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("COLDRANK_")}
    env |= {"COLDRANK_PORT": str(port), "COLDRANK_TIMEOUT_MS": "60000", "COLDRANK_DRAIN_S": "0", "no_proxy": "*"}
    # A reader pauses between blocks. Without that, the learner's first round would have only the earliest feedback.
    env["COLDRANK_LABEL_WINDOW"] = "0"
    with open(printed := clone / "printed", "w") as stdout, open(clone / "errors.log", "w") as stderr:
        shell = subprocess.Popen(
            ["bash", "-ec", script], cwd=clone, env=env, stdout=stdout, stderr=stderr, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            shell.wait(600)
        assert shell.returncode == 0, "\n".join(path.read_text() for path in (printed, *clone.rglob("*.log")))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
        shell.wait()
    return printed.read_text().split("\0")


def run_examples(page, folder, section=None, *, skip=(), env=None, client=None):
    """Runs the page's blocks from top to bottom in `folder`. Returns what each `sh` and `python` block printed.

    - `sh` blocks run under `sh -e`, with `env` added to the environment. A line `[NAME=value] coldrank serve ...`
      starts that server on a free port, which from then on stands for 127.0.0.1:8000. It runs until the next such line,
      or the end. `client` is a server that is running already.
    - `python` blocks run in this process, and share their variables.
    - A `yaml` block that starts with a comment such as `# spec.yaml` is written to that file.
    - A block that contains one of the texts in `skip` is left out.
    """
    with contextlib.chdir(folder), contextlib.ExitStack() as server:
        reader, printed = _Reader(server, client, env or {}), []
        for language, code in _BLOCK.findall(_text(page, section)):
            if any(text in code for text in skip):
                continue
            if language == "yaml" and (file := re.match(r"# (\S+\.yaml)\n", code)):
                Path(file[1]).write_text(code, encoding="utf-8")
            elif language in ("sh", "python"):
                printed.append(reader.shell(code) if language == "sh" else reader.python(code, page))
    assert printed, f"{page} has no example to run"
    return printed


class _Reader:
    def __init__(self, server, client, env):
        self._server, self._client, self._variables = server, client, {"__name__": "__main__"}
        self._env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "no_proxy": "*"} | env

    def _addressed(self, code):
        return code.replace("127.0.0.1:8000", f"127.0.0.1:{self._client.base_url.port}") if self._client else code

    def python(self, code, page):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(self._addressed(code), f"<{page}>", "exec"), self._variables)
        return printed.getvalue()

    def shell(self, code):
        if line := _SERVE.search(code := code.replace("\\\n", "")):
            before = self.shell(code[: line.start()])
            self._server.close()
            env = self._env | dict(each.split("=", 1) for each in shlex.split(line[1]))
            arguments = [word for word in shlex.split(line[2], comments=True) if word != "&"]
            self._client = self._server.enter_context(serving(*arguments, env=env))
            return before + self.shell(code[line.end() :])
        assert self._client or "127.0.0.1:8000" not in code, f"no server has been started for: {code}"
        command = ["sh", "-ec", self._addressed(code)]
        result = subprocess.run(command, env=os.environ | self._env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, code + result.stdout + result.stderr
        return result.stdout
