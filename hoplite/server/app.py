"""The server's ASGI application: routes, error responses and authentication."""

import time
from functools import partial
from http import HTTPStatus
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from hoplite.server import protocol
from hoplite.server.connections import MAX_CONNECTIONS
from hoplite.server.limits import RequestLimiter, SizeClass, WorkerPools, get_size_class
from hoplite.server.metrics import ServerMetrics
from hoplite.server.model_repository import BackgroundUpdater, ModelRepository
from hoplite.server.protocol import JSON_LENGTH_HEADER, InferenceRequest, RequestError, count_json_bytes, parse_request
from hoplite_core.delivery.inference.model import Model
from hoplite_core.errors import HopliteError, UsageError
from hoplite_core.images.types import ImageDecodeError
from hoplite_core.utils.http import AuthMiddleware

TOKEN_VARIABLE = "HOPLITE_TOKEN"
# Health probes send no credentials and may use HTTP/1.0, as HAProxy's do. These routes reveal no hoplite's name.
_LIVENESS_PATH = "/v2/health/live"
_READINESS_PATH = "/v2/health/ready"


def create_app(
    repository: ModelRepository,
    updater: BackgroundUpdater,
    *,
    include_scores: bool,
    max_connections: int = MAX_CONNECTIONS,
) -> Starlette:
    """Create the application for the models in `repository`, without authentication.

    Without `include_scores`, responses have only labels and detector flags.
    """
    endpoints = _Endpoints(
        repository, ServerMetrics(repository, updater), RequestLimiter(max_connections), include_scores
    )
    routes = []
    for model_path in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{model_path}/infer", endpoints.run_inference, methods=["POST"]),
            Route(f"{model_path}/ready", endpoints.get_model_readiness),
            Route(model_path, endpoints.get_model_metadata),
        ]
    routes += [
        Route("/v2", endpoints.get_server_metadata),
        Route(_LIVENESS_PATH, endpoints.get_liveness),
        Route(_READINESS_PATH, endpoints.get_readiness),
        Route("/v2/repository/index", endpoints.list_models, methods=["GET", "POST"]),
        Route("/metrics", endpoints.get_metrics),
    ]
    return Starlette(routes=routes, exception_handlers={HopliteError: _handle_error, HTTPException: _handle_error})


def add_token_auth(app: ASGIApp, token: str | None) -> ASGIApp:
    """Require `token` on all but the health routes. Without a token, accept only direct requests from this machine."""
    return AuthMiddleware(
        app,
        scheme="Bearer",
        credentials=token,
        create_error_response=_create_auth_error_response,
        is_public_path=lambda path: path in (_LIVENESS_PATH, _READINESS_PATH),
        reject_http_1_0=True,
    )


class _Endpoints:
    def __init__(
        self, repository: ModelRepository, metrics: ServerMetrics, limiter: RequestLimiter, include_scores: bool
    ) -> None:
        self._repository = repository
        self._metrics = metrics
        self._limiter = limiter
        self._include_scores = include_scores
        self._pools = WorkerPools()

    async def run_inference(self, request: Request) -> Response:
        start_time = time.perf_counter()
        metric_label = ""  # an unknown name must not create a time series
        status = 500
        try:
            model = self._repository.get_model(**request.path_params)
            metric_label = model.manifest.name
            async with self._limiter.read_body(request) as body:
                response = await self._dispatch_request(model, body, request.headers.get(JSON_LENGTH_HEADER))
            status = response.status_code
            self._metrics.request_seconds.labels(metric_label).observe(time.perf_counter() - start_time)
            return response
        except HopliteError as error:
            status = _to_request_error(error).status
            if request.path_params["name"] in self._repository.unavailable_reasons:
                metric_label = request.path_params["name"]
            raise
        finally:
            self._metrics.requests.labels(metric_label, status).inc()

    async def get_model_metadata(self, request: Request) -> Response:
        model = self._repository.get_model(**request.path_params)
        return JSONResponse(protocol.build_model_metadata(model, self._include_scores))

    async def get_model_readiness(self, request: Request) -> Response:
        model = self._repository.get_model(**request.path_params)
        return JSONResponse({"name": model.manifest.name, "ready": True})

    async def get_server_metadata(self, _: Request) -> Response:
        metadata = {"name": "hoplite", "version": version("hoplite-antivirus"), "extensions": ["binary_tensor_data"]}
        return JSONResponse(metadata)

    async def get_liveness(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def get_readiness(self, _: Request) -> Response:
        is_ready = bool(self._repository.models) and not self._repository.unavailable_reasons
        return JSONResponse({"ready": is_ready}, 200 if is_ready else 503)

    async def list_models(self, _: Request) -> Response:
        entries = [
            {"name": name, "version": str(model.manifest.release), "state": "READY"}
            for name, model in self._repository.models.items()
        ]
        entries += [
            {"name": name, "state": "UNAVAILABLE", "reason": reason}
            for name, reason in self._repository.unavailable_reasons.items()
        ]
        return JSONResponse(entries)

    async def get_metrics(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _dispatch_request(self, model: Model, body: bytes, json_length: str | None) -> Response:
        """Parse `body` in the pool for its JSON size, and run `model` in the pool for the images' size."""
        json_size_class = get_size_class(json_bytes=count_json_bytes(body, json_length))

        def parse_and_classify_request() -> InferenceRequest | Response:
            request = parse_request(body, json_length)
            if _get_request_size_class(request) != json_size_class:
                return request
            return self._classify_images(model, request)  # the same pool, so a second dispatch is unnecessary

        result = await self._pools.run_in_pool(json_size_class, parse_and_classify_request)
        if isinstance(result, Response):
            return result
        return await self._pools.run_in_pool(
            _get_request_size_class(result), partial(self._classify_images, model, result)
        )

    def _classify_images(self, model: Model, request: InferenceRequest) -> Response:
        requested_outputs = protocol.resolve_requested_outputs(model, request, self._include_scores)
        prediction = model.classify(request.images)
        self._metrics.images.labels(model.manifest.name).inc(len(prediction.indices))
        if prediction.suspicious is not None:
            self._metrics.suspicious_images.labels(model.manifest.name).inc(int(prediction.suspicious.sum()))
        return protocol.build_response(request, requested_outputs, model, prediction)


def _get_request_size_class(request: InferenceRequest) -> SizeClass:
    return get_size_class(image_count=len(request.images), pixel_count=request.pixel_count)


async def _handle_error(_: Request, error: Exception) -> Response:
    return _to_request_error(error).to_response()


def _to_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, HTTPException):
        return RequestError(f"{error.detail}. To classify, POST to /v2/models/NAME/infer.", error.status_code)
    return RequestError(str(error), 400 if isinstance(error, UsageError | ImageDecodeError) else 500)


def _create_auth_error_response(status: HTTPStatus) -> ASGIApp:
    if status == HTTPStatus.UNAUTHORIZED:
        message = "The token is missing or invalid. Send it as `Authorization: Bearer TOKEN`."
    else:
        message = (
            f"Without {TOKEN_VARIABLE}, only direct HTTP/1.1 requests from this machine are accepted. "
            f"Set {TOKEN_VARIABLE} to serve through a proxy."
        )
    return RequestError(message, status).to_response()
