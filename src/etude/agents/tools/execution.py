"""The python tool: rStar2's, run in the sandbox or on a code judge."""

import inspect
from typing import Any

from etude.agents.tools import runner
from etude.agents.tools.base import SelfTimed, Tool, ToolError, tool_of
from etude.agents.tools.config import PythonConfig
from etude.agents.tools.remote import Remote
from etude.agents.tools.sandbox import Sandbox
from etude.core.errors import EtudeError, InputError
from etude.rewards.endpoint import Endpoint

_ROUTE = "/run/long-batch"


class CodeJudge:
    def __init__(self, config: PythonConfig, url: str, timeout: float) -> None:
        url = url.rstrip("/").removesuffix(_ROUTE) + _ROUTE
        endpoint = Endpoint(
            "code judge",
            url,
            "ETUDE_CODE_JUDGE_API_KEY",
            timeout,
            config.retries,
            "agent.python.url",
        )
        self._source = inspect.getsource(runner)
        probe = self._request("6 * 7", "")
        self._remote = Remote(endpoint, _read_result, probe, config.concurrency or 32)

    def _request(self, code: str, given: str) -> dict[str, Any]:
        submission = {"type": "python", "solution": f"{self._source}\nrun({code!a})\n"}
        return {"type": "batch", "submissions": [submission | {"input": given}]}

    async def check(self) -> None:
        try:
            output, status = await self._remote.check()
        except EtudeError as error:
            raise InputError(str(error)) from None
        if status or "42" not in output:
            raise InputError(
                f"The code judge can't run a program ({output.strip()[-300:]}). Check its workers "
                "and agent.python.url."
            )

    async def run(self, code: str, given: str) -> tuple[str, int]:
        return await self._remote.ask(self._request(code, given))


def _read_result(reply: Any) -> tuple[str, int]:
    (result,) = reply["results"]
    worked = result["run_success"] and result["success"]
    reason = "" if worked else result.get("reason")
    if reason in ("queue_timeout", "internal_error"):  # the judge's failure, so ask again
        raise ConnectionError(reason)
    parts = (result.get("stdout"), result.get("stderr"), reason)
    return "\n".join(str(part).rstrip() for part in parts if part), int(not worked)


async def open_python(config: PythonConfig, request_timeout: float) -> Tool:
    place = CodeJudge(config, config.url, request_timeout) if config.url else Sandbox(config)
    await place.check()

    async def python(code: str, input: str = "") -> str:
        """Run Python code with `input` as stdin. Returns what it prints and its last expression."""
        output, status = await place.run(code, input)
        if status:
            raise ToolError(f"the program failed with status {status}.\n{output}".rstrip())
        return output.rstrip() or "(no output)"

    return SelfTimed(**vars(tool_of(python)))
