// The live view, which streams the camera and microphone as a call. It shows a verdict only while that is current.
import { addAbortListener, DEVICE_NAMES, getMonotonicSeconds, startCapture } from "./devices.js";
import { createElement, formatTime, getElement, setMessage } from "./dom.js";
import { fetchModel, session } from "./session.js";
import { loadValue, saveValue } from "./storage.js";

const DEVICE_KINDS = Object.keys(DEVICE_NAMES);
const UPDATE_INTERVAL_SECONDS = 2;
const MAX_UPDATE_AGE_SECONDS = 6; // from the end of its segment until its verdict is hidden
const MAX_BUFFERED_BYTES = 2 ** 21;
const SLOW_NOTICE_SECONDS = 3; // for which the notice stays after the last dropped message
const POLL_INTERVAL_MS = 250;
const HEADER_BYTES = 9; // the message type, and a float64 timestamp

const callLogs = []; // oldest first
let currentCall = null;

function isDeviceEnabled(kind) {
  return getElement(`use-${kind}`).checked && session.model.streams.includes(kind);
}

function formatSegment({ start, end }) {
  return `${formatTime(start)}–${formatTime(end)}`;
}

function encodeMessage(type, timestamp, payload) {
  const message = new Uint8Array(HEADER_BYTES + payload.byteLength);
  message[0] = type.charCodeAt(0);
  new DataView(message.buffer).setFloat64(1, timestamp, true);
  message.set(new Uint8Array(payload), HEADER_BYTES);
  return message;
}

/** A call's verdicts. Consecutive updates with the same headline are merged into one segment. */
class CallLog {
  #list = createElement("ol");
  #latestTimeLabel = null;

  constructor({ title, segments }) {
    this.title = title;
    this.segments = segments;
    const heading = createElement("h2", {}, title);
    getElement("call-logs").prepend(createElement("section", { className: "card call-log" }, heading, this.#list));
    for (const segment of segments) this.#renderSegment(segment);
    callLogs.push(this);
  }

  #renderSegment(segment) {
    this.#latestTimeLabel = createElement("span", { className: "muted" }, formatSegment(segment));
    const badge = createElement("span", { className: "badge" }, segment.headline);
    const properties = { className: segment.verdict, title: segment.explanation };
    this.#list.prepend(createElement("li", properties, this.#latestTimeLabel, badge));
  }

  addUpdate({ end, view: { verdict, headline, explanation } }) {
    const previous = this.segments.at(-1);
    if (previous?.headline === headline) {
      previous.end = end;
      this.#latestTimeLabel.textContent = formatSegment(previous);
    } else {
      const segment = { start: previous?.end ?? 0, end, verdict, headline, explanation };
      this.segments.push(segment);
      this.#renderSegment(segment);
    }
    saveValue("callLogs", callLogs);
  }
}

class Call {
  #abortController = new AbortController();
  #deviceControllers = {}; // by device kind; aborting one releases the device
  #log = null;
  #socket = null;
  #connectedAt = null;
  #firstTimestamp = null; // the origin of the updates' times
  #latestUpdate = null;
  #lastDroppedAt = -Infinity;
  #isStaleNoticeShown = false;

  get hasEnded() {
    return this.#abortController.signal.aborted;
  }

  async start() {
    getElement("call-button").textContent = "Stop";
    getElement("live-result").replaceChildren();
    getElement("live-result").classList.remove("ended");
    setMessage(getElement("live-error"));
    setMessage(getElement("live-status"), "Waiting for the devices.");
    // Nothing is sent until every enabled device is open, so that one stream's verdict is not mistaken for both's.
    for (const kind of DEVICE_KINDS) await this.updateDevice(kind);
    if (this.hasEnded) return;
    setMessage(getElement("live-status"), "Waiting for the first answer.");
    this.#openSocket();
    const timerId = setInterval(() => this.#updateNotices(), POLL_INTERVAL_MS);
    addAbortListener(this.#abortController.signal, () => clearInterval(timerId));
  }

  /** Opens or releases the device of `kind`, according to its checkbox. */
  async updateDevice(kind) {
    this.#deviceControllers[kind]?.abort();
    if (!DEVICE_KINDS.some(isDeviceEnabled)) this.end("No device is selected.");
    if (this.hasEnded || !isDeviceEnabled(kind)) return;
    this.#deviceControllers[kind] = new AbortController();
    const { signal } = this.#deviceControllers[kind];
    const handleFailure = (message) => {
      if (!signal.aborted) this.end(message);
    };
    const onEnded = () => handleFailure(`The ${DEVICE_NAMES[kind]} stopped, so the call has ended.`);
    try {
      await startCapture(kind, this.#sendMessage.bind(this), signal, onEnded);
    } catch (error) {
      handleFailure(error.message);
    }
  }

  #openSocket() {
    const url = new URL("live?view=true", location.href).href.replace("http", "ws");
    const protocols = session.token ? ["avdetect", `token.${session.token}`] : ["avdetect"];
    const socket = new WebSocket(url, protocols);
    socket.onmessage = ({ data }) => this.#handleUpdate(JSON.parse(data));
    socket.onclose = () => {
      this.end("The connection to the server was lost.");
      fetchModel().catch(() => {}); // browsers do not report why a socket closed, and the token may have changed
    };
    addAbortListener(this.#abortController.signal, () => {
      socket.onmessage = null;
      socket.onclose = null;
      socket.close();
    });
    this.#socket = socket;
    this.#connectedAt = getMonotonicSeconds();
  }

  #sendMessage(type, timestamp, payload) {
    if (this.#socket?.readyState !== WebSocket.OPEN) return;
    if (this.#socket.bufferedAmount > MAX_BUFFERED_BYTES) {
      this.#lastDroppedAt = getMonotonicSeconds();
      return;
    }
    this.#firstTimestamp ??= timestamp;
    this.#socket.send(encodeMessage(type, timestamp, payload));
  }

  #handleUpdate(update) {
    if (update.status === "error") {
      this.end(`The server ended the call: ${update.reason}.`);
      return;
    }
    if (update.end > update.start) {
      this.#latestUpdate = update;
      this.#log ??= new CallLog({ title: `Call at ${new Date().toLocaleTimeString()}`, segments: [] });
      this.#log.addUpdate(update);
    }
    if (this.#isStale()) return;
    getElement("live-result").innerHTML = update.view.html; // from the server's templates, which escape every value
    setMessage(getElement("live-status"));
    this.#isStaleNoticeShown = false;
  }

  /** Uses the call's clock, so that a lagging server is treated like an unresponsive one. */
  #isStale() {
    const elapsedSeconds = getMonotonicSeconds() - (this.#firstTimestamp ?? this.#connectedAt);
    const answeredSeconds = this.#latestUpdate?.end ?? UPDATE_INTERVAL_SECONDS;
    return elapsedSeconds - answeredSeconds > MAX_UPDATE_AGE_SECONDS;
  }

  #updateNotices() {
    getElement("live-slow-notice").hidden = getMonotonicSeconds() - this.#lastDroppedAt > SLOW_NOTICE_SECONDS;
    if (!this.#isStale() || this.#isStaleNoticeShown) return;
    this.#isStaleNoticeShown = true;
    getElement("live-result").replaceChildren();
    const notice = "There is no verdict now: the server has not answered for the last few seconds of the call.";
    setMessage(getElement("live-status"), notice);
  }

  end(errorMessage = "") {
    if (this.hasEnded) return;
    this.#abortController.abort();
    for (const controller of Object.values(this.#deviceControllers)) controller.abort();
    getElement("call-button").textContent = "Start";
    getElement("live-slow-notice").hidden = true;
    setMessage(getElement("live-error"), errorMessage);
    const status = this.#latestUpdate
      ? `The call has ended. Its last answer, below, was for ${formatSegment(this.#latestUpdate)}.`
      : "Nothing was judged.";
    setMessage(getElement("live-status"), status);
    getElement("live-result").classList.add("ended");
    getElement("live-result").innerHTML = this.#latestUpdate?.view.html ?? "";
  }
}

export function endCall() {
  currentCall?.end();
}

function toggleCall() {
  if (currentCall && !currentCall.hasEnded) {
    endCall();
  } else {
    currentCall = new Call();
    currentCall.start();
  }
}

export function setUpLive() {
  getElement("call-button").onclick = toggleCall;
  for (const kind of DEVICE_KINDS) getElement(`use-${kind}`).onchange = () => currentCall?.updateDevice(kind);
  for (const savedLog of loadValue("callLogs") ?? []) new CallLog(savedLog);
}
