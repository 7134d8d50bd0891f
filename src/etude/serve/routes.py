"""What an editor talks to: completions, feedback on them, and how learning stands."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from etude.core import openai_api as api
from etude.core.errors import EtudeError
from etude.core.serving import error_body, read_json
from etude.data.feedback import Verdict
from etude.serve.completions import Completions
from etude.sources.language.feedback import FeedbackSource

FEEDBACK = "/api/training/submit"
_MESSAGES = {
    "submitted": "It is on disk, and will be learned from.",
    "duplicate": "This completion has its feedback already.",
    "unknown": "It is on disk, but fits no completion of this server, so it is not learned from.",
    "ignored": "Only autocomplete events that say whether they were accepted are kept.",
}


class _Feedback(BaseModel):
    accepted: bool
    id: str | None = Field(None, alias="completionId", coerce_numbers_to_str=True)
    prompt: str | None = None
    prefix: str | None = None
    completion: str | None = None


def _verdict(sent: Any) -> Verdict | None:
    """RLinf's fork of Continue sends the fields alone, and Continue wraps them in an event."""
    if isinstance(sent, dict) and "name" in sent and isinstance(sent.get("data"), dict):
        if sent["name"] != "autocomplete" or sent["data"].get("accepted") is None:
            return None
        sent = sent["data"]
    found = _Feedback.model_validate(sent)
    return Verdict(found.accepted, found.id or None, found.prompt, found.prefix, found.completion)


def application(completions: Completions, source: FeedbackSource) -> FastAPI:
    journal = completions.journal

    async def feedback(request: Request) -> Response:
        verdict, outcome = _verdict(read_json(await request.body())), "ignored"
        try:
            if verdict:
                await completions.settled(verdict)
                outcome = await asyncio.to_thread(journal.add_verdict, verdict)
            waiting = await asyncio.to_thread(journal.waiting, source.after)
        except EtudeError as error:
            return api.reply(error_body(str(error), "server_error"), 507)
        said = {"status": outcome, "message": _MESSAGES[outcome], "queue_position": waiting}
        return api.reply(said)

    def status(_: Request) -> Response:
        learning = {"version": completions.completer.version, "learned": source.steps}
        return api.reply(learning | {"waiting": journal.waiting(source.after)} | journal.counts())

    app = FastAPI(openapi_url=None)
    app.add_route("/v1/completions", api.refusing(completions.answer), ["POST"])
    app.add_route("/v1/models", api.models, ["GET"])
    app.add_route(FEEDBACK, api.refusing(feedback), ["POST"])
    app.add_route("/status", status, ["GET"])
    return app
