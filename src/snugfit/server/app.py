"""The application: its routes, and the handlers that only describe the server."""

from datetime import UTC, datetime
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from snugfit.server import chat, completions, llava, messages, responses
from snugfit.server.chat_page import add_page
from snugfit.server.errors import handle_error, json_response
from snugfit.server.guards import Guards
from snugfit.server.requests import Body
from snugfit.server.service import Service, ServiceDep
from snugfit.utils.errors import SnugfitError

router = APIRouter()

_STARTED = datetime.now(UTC).replace(microsecond=0)


def make_app(service: Service) -> FastAPI:
    # FastAPI's own pages load their scripts from other hosts.
    app = FastAPI(title="snugfit", version=version("snugfit"), docs_url=None, redoc_url=None)
    app.state.service = service
    for routes in (chat.router, completions.router, responses.router, messages.router, llava.router, router):
        app.include_router(routes)
    add_page(app)
    for error in (SnugfitError, RequestValidationError, HTTPException):
        app.add_exception_handler(error, handle_error)
    origins = service.config.allowed_origins
    app.add_middleware(
        Guards,
        keys=service.config.api_keys,
        quota=service.memory_quota,
        allowed_origins=origins if service.config.on_loopback else ["*"],
    )
    if origins:
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"])
    return app


@router.get("/v1/models")
async def models(service: ServiceDep) -> Response:
    names = list(service.models)
    cards = [_model_card(service, name) for name in names]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}  # Anthropic's fields
    return json_response({"object": "list", "data": cards} | page)


@router.get("/v1/models/{name:path}")
async def model(name: str, service: ServiceDep) -> Response:
    service.check(Body(model=name))
    return json_response(_model_card(service, name or service.name))


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: ServiceDep) -> Response:
    service.check(Body())
    return Response()


@router.get("/metrics")
async def metrics(service: ServiceDep) -> Response:
    return Response(service.metrics.text(), media_type=CONTENT_TYPE_LATEST)


@router.get("/plan")
async def plan(service: ServiceDep) -> Response:
    return json_response({"model": service.name} | service.plan.to_dict())


def _model_card(service: Service, name: str) -> dict[str, object]:
    """With OpenAI's fields, vLLM's, and then Anthropic's."""
    is_adapter = name in service.processor.adapters
    return {
        "id": name,
        "object": "model",
        "created": int(_STARTED.timestamp()),
        "owned_by": "snugfit",
        "parent": service.name if is_adapter else None,
        "max_model_len": service.plan.max_model_len,
        "type": "model",
        "display_name": name,
        "created_at": _STARTED.isoformat(),
        "lifecycle": "active",
        "max_input_tokens": service.plan.max_model_len,
    }
