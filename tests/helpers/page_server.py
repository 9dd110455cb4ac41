"""The chat page with its real routes and guards, before a pretended model whose answers a test writes as they go."""

import asyncio
import json
import threading
from contextlib import contextmanager
from queue import Queue

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse

from snugfit.server.chat_page import add_page
from snugfit.server.errors import handle_error
from snugfit.server.guards import Guards, MemoryQuota
from snugfit.server.listening import bind
from snugfit.utils.errors import SnugfitError
from tests.helpers.serving import eventually


class PageServer:
    def __init__(self, plan):
        self.plan = plan
        self.url = None
        self.requests = []  # the body of each chat request
        self.refusal = None  # the response to the next one, in place of a stream
        self._streams = []

    def wait_for_request(self, count):
        eventually(lambda: len(self.requests) == count)
        return self.requests[-1]

    def write(self, finish_reason=None, **delta):
        self.send({"choices": [{"delta": delta, "finish_reason": finish_reason}]})

    def send(self, chunk):
        self._streams[-1].put(f"data: {json.dumps(chunk)}\n\n")

    def finish(self, content="", finish_reason="stop"):
        self.write(finish_reason, content=content)
        self._streams[-1].put("data: [DONE]\n\n")
        self.close()

    def close(self):
        self._streams[-1].put(None)

    async def _chat(self, request: Request) -> Response:
        stream = Queue()
        self._streams.append(stream)
        refusal, self.refusal = self.refusal, None
        self.requests.append(await request.json())

        async def events():
            while True:
                while stream.empty():
                    await asyncio.sleep(0.002)
                event = stream.get()
                if event is None:
                    return
                yield event

        return refusal or StreamingResponse(events(), media_type="text/event-stream")

    @contextmanager
    def running(self):
        app = FastAPI()
        add_page(app)
        app.add_api_route("/plan", lambda: self.plan)
        app.add_api_route("/v1/chat/completions", self._chat, methods=["POST"])
        for error in (SnugfitError, RequestValidationError):
            app.add_exception_handler(error, handle_error)
        app.add_middleware(Guards, keys=[], quota=MemoryQuota(), allowed_origins=[])
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0, ws="none"))
        with bind("127.0.0.1", 0) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                eventually(lambda: server.started)
                yield self
            finally:
                server.should_exit = True
                thread.join()
