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
from snugfit.engine.answering import Answering
from snugfit.engine.prompts import Prompt
from snugfit.server.generation import RunningRequest
from snugfit.server.media import check_images, decode_base64
from snugfit.server.requests import SamplingBody, WorkerBody
from snugfit.server.service import RequestOptions, Service, ServiceDep
from snugfit.utils.errors import SnugfitError

log = logging.getLogger(__name__)
router = APIRouter()

HEARTBEAT_SECONDS = 15.0
_KEEPALIVE_SECONDS = 2.0  # the controller gives up on a worker that is silent for 5 seconds


@router.post("/worker_get_status")
async def get_status(service: ServiceDep) -> dict[str, Any]:
    return _status(service)


@router.post("/worker_generate_stream")
async def generate_stream(body: WorkerBody, request: Request, service: ServiceDep) -> Response:
    """LLaVA's clients read errors from the chunks, and never from the HTTP status."""
    try:
        running = await _start(service, request, body)
    except SnugfitError as error:
        return Response(_chunk(str(error), error_code=1))

    async def chunks() -> AsyncIterator[bytes]:
        text = body.prompt  # every chunk holds all the text so far
        try:
            async for delta in running.deltas(_KEEPALIVE_SECONDS):
                text += delta.text
                yield _chunk(text, error_code=0)
        except SnugfitError as error:
            yield _chunk(str(error), error_code=1)

    return StreamingResponse(chunks())


async def _start(service: Service, request: Request, body: WorkerBody) -> RunningRequest:
    name = body.model if body.model in service.models else None  # LLaVA's clients may send any
    model = service.models[name or service.name]
    text = body.prompt
    if service.use_im_start_end:
        text = text.replace(IMAGE_MARK, f"<im_start>{IMAGE_MARK}<im_end>")
    is_greedy = body.temperature <= 0.001 or not body.top_p
    sampling = SamplingBody(
        model=name, temperature=0 if is_greedy else body.temperature, top_p=body.top_p or 1, stop=body.stop
    )
    service.check(sampling, num_sequences=1)
    check_images(service, len(body.images))

    def tokenize() -> Prompt:
        return model.processor.text(text, [decode_base64(image) for image in body.images])

    prompt = await service.in_thread(tokenize)
    answering = Answering(model.tokenizer, prompt.tokens)
    return await service.start(request, sampling, [(prompt, answering)], RequestOptions(body.max_new_tokens))


class Heartbeat(threading.Thread):
    """Registers this worker with the controller, and does so again whenever the controller has forgotten it."""

    def __init__(self, service: Service, controller: str, worker: str) -> None:
        super().__init__(name="snugfit-heartbeat", daemon=True)
        self.service = service
        self.controller = controller.rstrip("/")
        self.worker = worker.rstrip("/")
        self.stopping = threading.Event()
        self._has_registered = False

    def run(self) -> None:
        engine_loop = self.service.engine_loop
        pause = 0.0
        last_error = ""
        while not self.stopping.wait(pause) and not engine_loop.fatal_error:
            try:
                self._beat()
            except (OSError, ValueError, KeyError, TypeError, HTTPException) as error:
                if str(error) != last_error:
                    log.warning("The controller at %s does not answer (%s). Trying again.", self.controller, error)
                pause = HEARTBEAT_SECONDS / 5
                last_error = str(error)
            else:
                pause = HEARTBEAT_SECONDS
                last_error = ""

    def _beat(self) -> None:
        status = _status(self.service)
        if self._has_registered:
            reply = self._post("receive_heart_beat", queue_length=status["queue_length"])
            if reply["exist"]:
                return
        self._post("register_worker", check_heart_beat=True, worker_status=status)
        log.warning("Registered with %s as %s.", self.controller, self.worker)
        self._has_registered = True

    def _post(self, route: str, **fields: Any) -> Any:
        body = json.dumps({"worker_name": self.worker} | fields).encode()
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(f"{self.controller}/{route}", data=body, headers=headers)
        with urllib.request.urlopen(request, timeout=5) as response:
            return json.loads(response.read(2**16) or b"null")


def _status(service: Service) -> dict[str, Any]:
    return {"model_names": list(service.models), "speed": 1, "queue_length": service.num_unfinished}


def _chunk(text: str, *, error_code: int) -> bytes:
    return json.dumps({"text": text, "error_code": error_code}).encode() + b"\0"
