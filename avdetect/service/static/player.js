// Plays a file under its face boxes. Times are in seconds from the file's start, as in the result.
import { BoxOverlay } from "./boxes.js";
import { createElement, formatTime, getElement, setMessage } from "./dom.js";

const LOAD_TIMEOUT_MS = 20_000;
const DURATION_TOLERANCE_SECONDS = 0.5; // by which the browser's duration may be less than the server's

/** Loads `file` into a video element, and reports whether the browser can play it and decode its video. */
export async function openMedia(file) {
  const video = createElement("video", { preload: "auto", playsInline: true, src: URL.createObjectURL(file) });
  await new Promise((resolve) => {
    video.onloadeddata = resolve;
    video.onerror = resolve;
    video.load();
    setTimeout(resolve, LOAD_TIMEOUT_MS);
  });
  function close() {
    URL.revokeObjectURL(video.src);
    video.removeAttribute("src");
    video.load();
  }
  const canPlay = video.readyState > 0 && !video.error;
  const hasVideo = canPlay && video.videoWidth > 0;
  return { video, canPlay, hasVideo, close };
}

/** Returns `video.currentTime` at the file's start. Some browsers count from 0, and some keep the file's timestamps. */
function getTimeOffset(video, { first_timestamp: firstTimestamp, duration }) {
  const keepsTimestamps = video.currentTime > 0 || video.duration - (duration ?? 0) > firstTimestamp / 2;
  return keepsTimestamps ? firstTimestamp : 0;
}

function findNearestFrame(frames, time) {
  const getDistance = (frame) => Math.abs(frame.time - time);
  return frames.reduce((nearest, frame) => (getDistance(frame) < getDistance(nearest) ? frame : nearest));
}

export class Player {
  time = 0;
  onTimeChange = () => {};
  onSelectSubject = () => {};
  #view;
  #overlay = null;
  #media = null; // set while the browser can play the video, the audio or both
  #timeOffset = 0;
  #isFileMissing = false;
  #usesStillFrames = false;
  #isClosed = false;

  /** `filePromise` resolves to the file, or to null if it is no longer available. */
  constructor(filePromise, view) {
    this.#view = view;
    this.element = getElement("player-template").content.firstElementChild.cloneNode(true);
    if (view.frame_size) {
      const [width, height] = view.frame_size;
      this.#findChild("viewport").style.setProperty("--aspect-ratio", width / height);
      const onSelect = (key) => this.onSelectSubject(key);
      this.#overlay = new BoxOverlay(this.#findChild("overlay"), view.faces, view.frame_size, onSelect);
    }
    this.#findChild("seek-bar").oninput = ({ target }) => this.seek(target.valueAsNumber);
    this.#findChild("play-button").onclick = () => this.#togglePlayback();
    this.#updateLayout();
    this.#loadMedia(filePromise);
  }

  #findChild(className) {
    return this.element.querySelector(`.${className}`);
  }

  get #duration() {
    const mediaDuration = this.#media ? this.#media.video.duration - this.#timeOffset : this.#view.frames.at(-1)?.time;
    return this.#view.duration ?? (Number.isFinite(mediaDuration) ? mediaDuration : 0);
  }

  async #loadMedia(filePromise) {
    const file = await filePromise;
    this.#isFileMissing = !file;
    if (file) this.#attachMedia(await openMedia(file));
    this.element.dataset.ready = true;
    this.#updateLayout();
  }

  #attachMedia(media) {
    const { video } = media;
    this.#timeOffset = getTimeOffset(video, this.#view);
    const isTruncated = video.duration - this.#timeOffset < this.#view.duration - DURATION_TOLERANCE_SECONDS;
    if (this.#isClosed || !media.canPlay || (isTruncated && this.#view.frames.length)) {
      media.close();
      return;
    }
    this.#media = media;
    this.#findChild("viewport").prepend(video);
    video.onplay = () => this.#animatePlayback();
    video.onpause = () => this.#render();
    video.onerror = () => {
      this.#media = null;
      video.remove();
      this.#updateLayout();
    };
    this.seek(this.time);
  }

  /** Shows the video if the browser can decode it, and otherwise the server's still frames. */
  #updateLayout() {
    const hasVideo = Boolean(this.#media?.hasVideo);
    this.#usesStillFrames = !hasVideo && this.#view.frames.length > 0;
    this.#findChild("still-frame").hidden = !this.#usesStillFrames;
    this.#findChild("viewport").hidden = !hasVideo && !this.#usesStillFrames;
    this.#findChild("play-button").hidden = !this.#media;
    this.#findChild("seek-bar").max = this.#duration;
    if (this.#media) this.#media.video.hidden = !hasVideo;
    setMessage(this.#findChild("playback-notice"), this.#getNotices().join(" "));
    this.#render();
  }

  #getNotices() {
    const notices = [];
    if (this.#isFileMissing) {
      notices.push("The browser kept the result but not the file. Drop the file again to play it.");
    } else if (this.element.dataset.ready && (this.#usesStillFrames || !this.#media)) {
      const limitation = this.#usesStillFrames ? "show the video, so these are frames of it" : "play the file";
      notices.push(`This browser cannot ${limitation}. That does not affect the result.`);
    }
    if (this.#view.faces.length && !this.#view.frame_size) {
      notices.push("The file has several video tracks, so no boxes are drawn.");
    }
    return notices;
  }

  #togglePlayback() {
    if (this.#media.video.paused) this.#media.video.play();
    else this.pause();
  }

  #animatePlayback() {
    if (!this.#media || this.#media.video.paused) return;
    this.time = Math.max(this.#media.video.currentTime - this.#timeOffset, 0);
    this.#render();
    requestAnimationFrame(() => this.#animatePlayback());
  }

  #render() {
    let displayedTime = this.time;
    if (this.#usesStillFrames) {
      const frame = findNearestFrame(this.#view.frames, this.time);
      const image = this.#findChild("still-frame");
      if (image.src !== frame.image_url) image.src = frame.image_url;
      displayedTime = frame.time;
    }
    this.#overlay?.render(displayedTime);
    this.#findChild("play-button").textContent = this.#media?.video.paused === false ? "Pause" : "Play";
    this.#findChild("seek-bar").value = this.time;
    this.#findChild("time-display").textContent = `${formatTime(this.time)} / ${formatTime(this.#duration)}`;
    this.onTimeChange(this.time);
  }

  seek(time) {
    this.time = Math.min(Math.max(time, 0), this.#duration);
    if (this.#media) this.#media.video.currentTime = this.#timeOffset + this.time;
    this.#render();
  }

  pause() {
    this.#media?.video.pause();
  }

  close() {
    this.#isClosed = true;
    this.#media?.close();
    this.#media = null;
  }
}
