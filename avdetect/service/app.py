"""The HTTP and WebSocket routes."""

import json
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, WebSocket
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from avdetect.inference.detector import Detector, ProgressCallback
from avdetect.inference.results import CAVEAT, Result
from avdetect.media.suffixes import SUFFIXES_BY_MEDIUM
from avdetect.reporting.evidence.findings import list_caveats
from avdetect.reporting.evidence.render import STYLESHEET_PATH
from avdetect.reporting.evidence.report import Report, make_report
from avdetect.service.calls import CallHandler
from avdetect.service.guard import AccessControlMiddleware, build_error_response
from avdetect.service.jobs import Emit, JobQueue, Task, Upload
from avdetect.service.limits import Limits
from avdetect.service.views import build_file_view, generate_attention_overlays
from avdetect.utils.errors import AvdetectError, format_os_error
from avdetect.version import VERSION

STATIC_DIRECTORY = Path(__file__).parent / "static"
FILE_SCHEMA = {"type": "string", "format": "binary"}
ERROR_DESCRIPTIONS = {
    400: "The form is malformed, or has too many parts.",
    401: "The token is missing or wrong.",
    403: "The Host or Origin header is not allowed.",
    408: "The upload timed out.",
    413: "The upload is too large.",
    415: "The body is not multipart/form-data.",
    422: "Nothing was scored. Where a file was read, the body is its result.",
    503: "The queue or the disk is full.",
}

Without = Annotated[str, Query(description="Streams to ignore, such as audio,landmarks.")]


@dataclass
class ErrorResponse:
    status: Literal["error", "unavailable"]
    reason: str


@dataclass
class Results:
    results: list[Result]


def _describe_upload(field: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Return the OpenAPI options of a route that takes a form with `field`.

    The form is not a route parameter, because FastAPI would then read it before any limit is applied.
    """
    form = {"type": "object", "required": [field], "properties": {field: schema}}
    return {
        "openapi_extra": {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}},
        "responses": {code: {"model": ErrorResponse, "description": text} for code, text in ERROR_DESCRIPTIONS.items()},
    }


def _describe_model(detector: Detector, limits: Limits) -> dict[str, Any]:
    model = detector.model
    live_error = None
    try:
        detector.live()
    except AvdetectError as error:
        live_error = str(error)
    return {
        **model.config.model_dump(include={"architecture", "datasets"}),
        "decisions": {name: model.config.get_supported_decision(name).model_dump() for name in model.config.decisions},
        "notes": model.config.format_notes(),
        "sha256": model.sha256,
        "device": str(detector.device),
        "medium": detector.recipe.medium,
        "suffixes": sorted(SUFFIXES_BY_MEDIUM[detector.recipe.medium]),
        "recipe": detector.recipe.model_dump(),
        "streams": detector.streams,
        "detects": model.network.detects,
        "caveat": CAVEAT,
        "caveats": list_caveats(detector),
        "live": {"available": live_error is None, "reason": live_error},
        "max_upload_bytes": limits.max_upload_bytes,
    }


def _describe_os_error(error: OSError) -> str:
    return f"the server could not handle the upload: {format_os_error(error)}"


def _build_progress_callback(emit: Emit) -> ProgressCallback:
    return lambda seconds, duration: emit({"progress": {"seconds": seconds, "duration": duration}})


def _score_upload(detector: Detector, upload: Upload, without: str, emit: Emit) -> Result:
    return replace(detector.score(upload.path, without, _build_progress_callback(emit)), path=upload.name)


def _build_upload_report(detector: Detector, upload: Upload, without: str, emit: Emit) -> Report:
    return make_report(detector, upload.path, without, _build_progress_callback(emit), name=upload.name or "upload")


def create_app(
    detector: Detector, token: str | None = None, allowed_hosts: Collection[str] = (), limits: Limits | None = None
) -> FastAPI:
    """Return the application that serves `detector`. It accepts loopback host names and `allowed_hosts`."""
    limits = limits or Limits()
    job_queue = JobQueue(limits)
    call_handler = CallHandler(detector, limits)
    model_description = _describe_model(detector, limits)
    single_upload = _describe_upload("file", FILE_SCHEMA)
    batch_upload = _describe_upload("files", {"type": "array", "items": FILE_SCHEMA})

    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(title="avdetect", version=VERSION, docs_url=None, redoc_url=None)
    app.description = f"A higher score means fake. {CAVEAT} Live calls use the WebSocket at /live."
    app.add_middleware(AccessControlMiddleware, token=token, allowed_hosts=allowed_hosts)
    app.state.pools = (job_queue, call_handler)  # `Server.shutdown` closes them

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return build_error_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(AvdetectError)
    async def handle_input_error(_: Request, error: AvdetectError) -> Response:
        return build_error_response(422, str(error))

    @app.exception_handler(OSError)
    async def handle_os_error(_: Request, error: OSError) -> Response:
        return build_error_response(503, _describe_os_error(error))

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(_: Request, error: ClientDisconnect) -> Response:
        return build_error_response(400, "the connection was dropped")

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    @app.get("/static/report.css", include_in_schema=False)
    async def get_stylesheet() -> Response:
        return FileResponse(STYLESHEET_PATH)

    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))

    # A route's `name` determines its OpenAPI operation ID, which generated clients depend on.
    @app.get("/health", name="health")
    async def get_health() -> dict[str, str]:
        """Respond whenever the model is loaded, even if the queue is full."""
        return {"status": "ok"}

    @app.get("/model", name="model")
    async def get_model() -> dict[str, Any]:
        """Return the model's inputs, its thresholds, and the notes to display with its scores."""
        return model_description

    @app.post("/predictions", name="predictions", response_model=Result, **single_upload)
    async def score_file(request: Request, without: Without = "") -> Response:
        """Score one file. The response is the object that `avdetect score --json` prints."""

        def run_task(uploads: list[Upload], emit: Emit) -> Result:
            return _score_upload(detector, uploads[0], without, emit)

        job = await job_queue.start_job(request, "file", 1, run_task)
        result = await job.wait_for_result(request)
        return JSONResponse(result.to_dict(), 200 if result.status == "ok" else 422)

    @app.post("/predict", name="predict", response_model=Results, **batch_upload)
    async def score_files(request: Request, without: Without = "") -> Response:
        """Score several files, in order. An unreadable file does not affect the others."""

        def run_task(uploads: list[Upload], emit: Emit) -> list[dict[str, Any]]:
            results = detector.score_many([upload.path for upload in uploads], without)
            return [
                replace(result, path=upload.name).to_dict() for upload, result in zip(uploads, results, strict=True)
            ]

        job = await job_queue.start_job(request, "files", limits.max_files, run_task)
        results = await job.wait_for_result(request)
        has_scored_file = any(result["status"] == "ok" for result in results)
        return JSONResponse({"results": results}, 200 if has_scored_file else 422)

    @app.post("/report", name="report", response_class=HTMLResponse, **single_upload)
    async def create_report(request: Request, without: Without = "") -> Response:
        """Score one file, and return its evidence report. If the file was not scored, the report says why."""

        def run_task(uploads: list[Upload], emit: Emit) -> Response:
            report = _build_upload_report(detector, uploads[0], without, emit)
            headers = {"Content-Disposition": 'attachment; filename="report.html"'}
            return HTMLResponse(report.render_html(), 200 if report.result.status == "ok" else 422, headers)

        job = await job_queue.start_job(request, "file", 1, run_task)
        return await job.wait_for_result(request)

    async def stream_task_events(request: Request, task: Task) -> Response:
        job = await job_queue.start_job(request, "file", 1, task)

        async def generate_lines() -> AsyncIterator[str]:
            # The status code is sent before the task ends, so its error becomes the last event.
            try:
                async for event in job.stream_events():
                    yield json.dumps(event) + "\n"
            except AvdetectError as error:
                yield json.dumps({"error": str(error)}) + "\n"
            except OSError as error:
                yield json.dumps({"error": _describe_os_error(error)}) + "\n"

        return StreamingResponse(generate_lines(), media_type="application/x-ndjson")

    @app.post("/view", include_in_schema=False)
    async def stream_view(request: Request, name: str = "", frames: bool = False) -> Response:
        """Stream `progress` events, then the page's `view` of one file. `name` is the file's exact name."""

        def run_task(uploads: list[Upload], emit: Emit) -> None:
            upload = replace(uploads[0], name=name or uploads[0].name)
            report = _build_upload_report(detector, upload, "", emit)
            emit({"view": build_file_view(detector, report, upload.path, frames)})

        return await stream_task_events(request, run_task)

    @app.post("/explanations", name="explanations", response_class=StreamingResponse, **single_upload)
    async def stream_explanations(request: Request) -> Response:
        """Score one file, and stream lines of JSON: `progress` events, one `result`, then `attention` events."""

        def run_task(uploads: list[Upload], emit: Emit) -> None:
            result = _score_upload(detector, uploads[0], "", emit)
            emit({"result": result.to_dict()})
            if result.faces:
                for overlay in generate_attention_overlays(detector, uploads[0].path):
                    emit({"attention": overlay})

        return await stream_task_events(request, run_task)

    @app.websocket("/live")
    async def serve_call(socket: WebSocket, participant: str | None = None, view: bool = False) -> None:
        await call_handler.serve_call(socket, participant, view)

    return app
