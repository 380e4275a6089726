// Captures the camera and the microphone as timestamped messages.
import { createElement, getElement } from "./dom.js";

const FRAME_RATE = 25;
const MAX_FRAME_SIDE = 640; // pixels
const JPEG_QUALITY = 0.9;
const SAMPLE_RATE = 16000;
const MAX_CLOCK_DRIFT_SECONDS = 0.25; // between the microphone's clock and the page's
const CONSTRAINTS = {
  video: { frameRate: FRAME_RATE },
  audio: { echoCancellation: false, noiseSuppression: false, autoGainControl: false },
};
const ERROR_DESCRIPTIONS = {
  NotAllowedError: "permission was refused",
  NotFoundError: "none was found",
  NotReadableError: "another program may be using it",
};

export const DEVICE_NAMES = { video: "camera", audio: "microphone" };

export function getMonotonicSeconds() {
  return performance.now() / 1000;
}

/** Calls `listener` when `signal` aborts, or immediately if it already has. */
export function addAbortListener(signal, listener) {
  if (signal.aborted) listener();
  else signal.addEventListener("abort", listener);
}

/** Encodes synchronously: toBlob waits until the browser is idle, which drops frames on a busy machine. */
function encodeJpeg(canvas) {
  const base64 = canvas.toDataURL("image/jpeg", JPEG_QUALITY).split(",")[1];
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length).map((_, index) => binary.charCodeAt(index));
  return bytes.buffer;
}

function captureCamera(stream, sendMessage, signal) {
  const video = getElement("camera-preview");
  const canvas = createElement("canvas");
  const context = canvas.getContext("2d", { willReadFrequently: true });
  video.srcObject = stream;
  const timerId = setInterval(() => {
    if (!video.videoWidth) return;
    const scale = Math.min(MAX_FRAME_SIDE / Math.max(video.videoWidth, video.videoHeight), 1);
    canvas.width = video.videoWidth * scale;
    canvas.height = video.videoHeight * scale;
    const timestamp = getMonotonicSeconds();
    context.drawImage(video, 0, 0, canvas.width, canvas.height);
    sendMessage("V", timestamp, encodeJpeg(canvas));
  }, 1000 / FRAME_RATE);
  addAbortListener(signal, () => {
    clearInterval(timerId);
    video.srcObject = null;
  });
}

async function captureMicrophone(stream, sendMessage, signal) {
  const context = new AudioContext({ sampleRate: SAMPLE_RATE });
  addAbortListener(signal, () => context.close());
  await context.audioWorklet.addModule("static/microphone.js");
  if (signal.aborted) return;
  const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
  const workletNode = new AudioWorkletNode(context, "microphone", options);
  let timestamp = -Infinity; // of the next chunk, by the sample count
  workletNode.port.onmessage = ({ data: samples }) => {
    const duration = samples.length / SAMPLE_RATE;
    const measuredStart = getMonotonicSeconds() - duration;
    if (signal.aborted || timestamp > measuredStart + MAX_CLOCK_DRIFT_SECONDS) return;
    if (timestamp < measuredStart - MAX_CLOCK_DRIFT_SECONDS) timestamp = measuredStart;
    sendMessage("A", timestamp, samples.buffer);
    timestamp += duration;
  };
  context.createMediaStreamSource(stream).connect(workletNode);
}

/**
 * Captures `kind`, "video" or "audio", until `signal` aborts, which releases the device.
 * `onEnded` is called if the device stops for another reason.
 */
export async function startCapture(kind, sendMessage, signal, onEnded) {
  if (!navigator.mediaDevices) throw new Error("Browsers allow the camera only on localhost or over HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ [kind]: CONSTRAINTS[kind] }).catch((error) => {
    const description = ERROR_DESCRIPTIONS[error.name] ?? error.message;
    throw new Error(
      `The ${DEVICE_NAMES[kind]} could not be opened: ${description}. Uncheck it to continue without it.`,
    );
  });
  for (const track of stream.getTracks()) {
    track.onended = onEnded;
    addAbortListener(signal, () => track.stop());
  }
  if (signal.aborted) return;
  if (kind === "video") captureCamera(stream, sendMessage, signal);
  else await captureMicrophone(stream, sendMessage, signal);
}
