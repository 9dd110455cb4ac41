"""The protocol between LLaVA's controller, its web page and a worker."""

import json
import logging
import threading
import urllib.request
from collections.abc import AsyncIterator
from http.client import HTTPException
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from snugfit.checkpoint.llava import IMAGE_MARK
from snugfit.server.media import check_images, decoded
from snugfit.server.requests import Generating, WorkerBody
from snugfit.server.service import RequestOptions, Served, Service
from snugfit.utils.errors import SnugfitError

log = logging.getLogger(__name__)
router = APIRouter()

HEARTBEAT_SECONDS = 15.0
_PATIENCE = 2.0  # the controller gives up on a worker that is silent for 5 seconds


@router.post("/worker_get_status")
async def get_status(service: Served) -> dict[str, Any]:
    return _status(service)


@router.post("/worker_generate_stream")
async def generate_stream(body: WorkerBody, request: Request, service: Served) -> Response:
    """Its clients read errors from the chunks, and never from the status."""
    prompt = body.prompt
    if service.prompts.meta_model.checkpoint.stored_config.get("mm_use_im_start_end"):
        prompt = prompt.replace(IMAGE_MARK, f"<im_start>{IMAGE_MARK}<im_end>")
    is_greedy = body.temperature <= 0.001 or not body.top_p
    options = Generating(temperature=0 if is_greedy else body.temperature, top_p=body.top_p or 1, stop=body.stop)
    try:
        service.check(options, 1)
        check_images(service, len(body.images))
        read = await service.read(lambda: service.prompts.text(prompt, [decoded(image) for image in body.images]))
        run = await service.start(request, options, [read], RequestOptions(body.max_new_tokens, continues_text=True))
    except SnugfitError as error:
        return Response(_chunk(str(error), 1))

    async def chunks() -> AsyncIterator[bytes]:
        text = body.prompt
        try:
            async for delta in run.deltas(_PATIENCE):
                yield _chunk(text := text + delta.text, 0)
        except SnugfitError as error:
            yield _chunk(str(error), 1)

    return StreamingResponse(chunks())


class Heartbeat(threading.Thread):
    """Registers, and does so again whenever the controller has forgotten this worker."""

    def __init__(self, service: Service, controller: str, worker: str) -> None:
        super().__init__(name="snugfit-heartbeat", daemon=True)
        self.service, self.controller, self.worker = service, controller.rstrip("/"), worker.rstrip("/")
        self.stopping = threading.Event()

    def run(self) -> None:
        is_known, pause, last_error = False, 0.0, ""
        while not self.stopping.wait(pause) and not self.service.engine_loop.death:
            status = _status(self.service)
            try:
                if not (is_known and self._post("receive_heart_beat", queue_length=status["queue_length"])["exist"]):
                    self._post("register_worker", check_heart_beat=True, worker_status=status)
                    log.warning("Registered with %s as %s.", self.controller, self.worker)
                is_known, pause, last_error = True, HEARTBEAT_SECONDS, ""
            except (OSError, ValueError, KeyError, TypeError, HTTPException) as error:
                if str(error) != last_error:
                    log.warning("The controller at %s does not answer (%s). Trying again.", self.controller, error)
                pause, last_error = HEARTBEAT_SECONDS / 5, str(error)

    def _post(self, route: str, **fields: Any) -> Any:
        body = json.dumps({"worker_name": self.worker} | fields).encode()
        request = urllib.request.Request(f"{self.controller}/{route}", body, {"content-type": "application/json"})
        with urllib.request.urlopen(request, timeout=5) as response:
            return json.loads(response.read(2**16) or b"null")


def _status(service: Service) -> dict[str, Any]:
    return {"model_names": service.options.names, "speed": 1, "queue_length": service.unfinished}


def _chunk(text: str, error_code: int) -> bytes:
    return json.dumps({"text": text, "error_code": error_code}).encode() + b"\0"
