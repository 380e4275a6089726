// Uploads one file for scoring. It retries while the server's queue is full, and after the token is entered again.
import { requestToken, session } from "./session.js";

const MEBIBYTE = 2 ** 20;

/** Resolves to the finished request, also if it failed. Unlike fetch, XMLHttpRequest reports upload progress. */
function postFile(url, file, { name, onProgress, signal }) {
  const request = new XMLHttpRequest();
  request.upload.onprogress = ({ loaded, total }) => onProgress("Uploading", loaded / total);
  request.upload.onload = () => onProgress("Scoring");
  request.onprogress = () => {
    const { progress } = parseLastEvent(request);
    if (progress) onProgress("Scoring", progress.seconds / progress.duration);
  };
  request.open("POST", url);
  for (const [header, value] of Object.entries(session.headers)) request.setRequestHeader(header, value);
  const form = new FormData();
  form.append("file", file, name);
  request.send(form);
  signal.addEventListener("abort", () => request.abort());
  return new Promise((resolve) => request.addEventListener("loadend", () => resolve(request)));
}

/** Returns the last complete line of the NDJSON response, or an empty object. */
function parseLastEvent({ status, responseText }) {
  const lineEnd = responseText.lastIndexOf("\n");
  if (status !== 200 || lineEnd <= 0) return {};
  const lineStart = responseText.lastIndexOf("\n", lineEnd - 1) + 1;
  return JSON.parse(responseText.slice(lineStart, lineEnd));
}

async function isFileReadable(file) {
  try {
    await file.stream().getReader().read();
    return true;
  } catch {
    return false;
  }
}

async function getErrorMessage(request, file) {
  if (request.status === 0) {
    // A file that cannot be read and a network error both give status 0.
    if (await isFileReadable(file)) return "The connection to the server was lost.";
    return "The browser cannot read the file. It may have been moved, changed or deleted.";
  }
  if (request.status === 200) return parseLastEvent(request).error ?? "The server stopped before it had an answer.";
  const isJson = request.getResponseHeader("Content-Type") === "application/json";
  const reason = isJson ? JSON.parse(request.responseText).reason : `error ${request.status}`;
  return `The server refused it: ${reason}.`;
}

/** Resolves to the file's view. With `includeFrames`, the view has still frames of the video. */
export async function uploadFile(file, { name, includeFrames, onProgress, signal }) {
  const maxBytes = session.model.max_upload_bytes;
  if (file.size > maxBytes) {
    throw new Error(`The file is larger than this server's limit of ${maxBytes / MEBIBYTE} MiB.`);
  }
  // The multipart encoding of a name is ambiguous, so the exact name is also a query parameter.
  const query = new URLSearchParams({ name, frames: includeFrames });
  for (;;) {
    signal.throwIfAborted();
    const request = await postFile(`view?${query}`, file, { name, onProgress, signal });
    const retryAfterSeconds = Number(request.getResponseHeader("Retry-After"));
    if (request.status === 401) {
      onProgress("Waiting for the token");
      await requestToken();
    } else if (request.status === 503 && retryAfterSeconds) {
      onProgress("Waiting for the server");
      await new Promise((resolve) => setTimeout(resolve, 1000 * retryAfterSeconds));
    } else {
      const { view } = parseLastEvent(request);
      if (view) return view;
      throw new Error(await getErrorMessage(request, file));
    }
  }
}
