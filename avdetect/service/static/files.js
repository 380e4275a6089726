// The file list. Files are scored in order, and each entry keeps its result or error across reloads.
import { collectChosenFiles, collectDroppedFiles } from "./directories.js";
import { createElement, escapeControlCharacters, getElement, setMessage } from "./dom.js";
import { openMedia, Player } from "./player.js";
import { renderResult } from "./result.js";
import { session } from "./session.js";
import {
  deleteEntryRecords,
  generateId,
  loadBlob,
  loadResult,
  loadValue,
  saveBlob,
  saveResult,
  saveValue,
} from "./storage.js";
import { uploadFile } from "./upload.js";

const MAX_STORED_MEDIA_BYTES = 2 ** 30; // per tab; results are stored regardless
const MAX_LISTED_PATHS = 3;
const DOWNLOAD_URL_TTL_MS = 60_000;

const entries = [];
let selectedEntry = null;
let player = null;
let scoringQueue = Promise.resolve();
let mediaStorageQueue = Promise.resolve();

class Entry {
  view = null; // the server's response
  errorMessage = null;
  #file;
  #abortController = new AbortController();
  #status = createElement("span", { className: "status" });
  #progressBar = createElement("progress");

  /** `metadata` has `id`, `path` and `storedBytes`. `file` is null for an entry that is restored after a reload. */
  constructor(metadata, file = null) {
    this.metadata = metadata;
    this.#file = file;
    this.displayName = escapeControlCharacters(metadata.path);
    const name = createElement("span", { className: "file-name" }, this.displayName);
    const selectProperties = { className: "entry", onclick: () => selectEntry(this) };
    this.selectButton = createElement("button", selectProperties, name, this.#status, this.#progressBar);
    const removeProperties = {
      className: "remove-button",
      ariaLabel: `Remove ${this.displayName}`,
      onclick: () => this.#remove(),
    };
    const removeButton = createElement("button", removeProperties, "×");
    this.listItem = createElement("li", { className: "unjudged" }, this.selectButton, removeButton);
  }

  get fileName() {
    return this.metadata.path.split("/").at(-1);
  }

  /** Resolves to the file, or to null if the page was reloaded and the file was not stored. */
  async loadFile() {
    return this.#file ?? loadBlob(this.metadata.id, "media");
  }

  async storeFile() {
    if (this.#abortController.signal.aborted) return;
    // A failure costs only playback after a reload, which the player then reports.
    await saveBlob(this.metadata.id, "media", this.#file).catch(() => {});
    if (this.#abortController.signal.aborted) await deleteEntryRecords(this.metadata.id);
  }

  /** Shows the stored result, or queues the file again if it has none. */
  async restore() {
    const result = await loadResult(this.metadata.id);
    if (result) this.#setResult(result);
    else this.enqueue();
  }

  enqueue() {
    this.errorMessage = null;
    this.#setProgress("Waiting");
    scoringQueue = scoringQueue.then(() => this.#score());
  }

  /** Without a finite `fraction`, the progress bar is indeterminate. */
  #setProgress(status, fraction) {
    this.#status.textContent = status;
    this.#progressBar.hidden = false;
    if (Number.isFinite(fraction)) this.#progressBar.value = fraction;
    else this.#progressBar.removeAttribute("value");
  }

  async #score() {
    const { signal } = this.#abortController;
    if (signal.aborted) return;
    const result = { view: null, errorMessage: null };
    try {
      result.view = await this.#requestView(signal);
    } catch (error) {
      result.errorMessage = error.message;
    }
    if (signal.aborted) return;
    await saveResult(this.metadata.id, result); // first, so that a visible result always survives a reload
    if (signal.aborted) await deleteEntryRecords(this.metadata.id);
    else this.#setResult(result);
  }

  async #requestView(signal) {
    const file = await this.loadFile();
    if (!file) throw new Error("The page was reloaded before this file was scored. Drop it again.");
    const media = await openMedia(file);
    media.close();
    const onProgress = this.#setProgress.bind(this);
    return uploadFile(file, { name: this.fileName, includeFrames: !media.hasVideo, onProgress, signal });
  }

  #setResult({ view, errorMessage }) {
    this.view = view;
    this.errorMessage = errorMessage;
    this.#progressBar.hidden = true;
    this.#status.textContent = view?.headline ?? errorMessage;
    this.listItem.className = view?.verdict ?? "unjudged";
    if (selectedEntry === this) selectEntry(this);
  }

  #remove() {
    this.#abortController.abort();
    this.listItem.remove();
    entries.splice(entries.indexOf(this), 1);
    saveEntryList();
    deleteEntryRecords(this.metadata.id);
    if (selectedEntry === this) selectEntry(entries.at(-1) ?? null);
  }
}

function saveEntryList() {
  const metadataList = entries.map((entry) => entry.metadata);
  saveValue("entries", metadataList);
}

function appendEntry(metadata, file) {
  const entry = new Entry(metadata, file);
  entries.push(entry);
  getElement("entries").append(entry.listItem);
  return entry;
}

function renderPlaceholder(headline, ...children) {
  const heading = createElement("h2", { className: "headline" }, headline);
  const card = createElement("section", { className: "card verdict unjudged" }, heading, ...children);
  getElement("file-result").replaceChildren(card);
}

function renderError(entry) {
  function retryScoring() {
    entry.enqueue();
    selectEntry(entry);
  }
  const message = createElement("p", { className: "explanation" }, entry.errorMessage);
  const retryButton = createElement("button", { onclick: retryScoring }, "Try again");
  renderPlaceholder("Not scored", message, retryButton);
}

/** Shows the details of `entry`, or hides the details if it is null. */
function selectEntry(entry) {
  selectedEntry = entry;
  saveValue("selectedEntryId", entry?.metadata.id ?? null);
  player?.close();
  player = null;
  for (const candidate of entries) candidate.selectButton.ariaCurrent = candidate === entry;
  getElement("details").hidden = !entry;
  if (!entry) return;
  getElement("selected-name").textContent = entry.displayName;
  getElement("save-report").hidden = !entry.view;
  if (entry.view) {
    if (entry.view.is_playable) player = new Player(entry.loadFile(), entry.view);
    renderResult(getElement("file-result"), entry.view.html, player);
  } else if (entry.errorMessage) {
    renderError(entry);
  } else {
    renderPlaceholder("No answer yet", createElement("p", {}, "The list shows its progress."));
  }
}

function downloadReport(entry) {
  const blob = new Blob([entry.view.report_html], { type: "text/html" });
  const href = URL.createObjectURL(blob);
  const download = `${escapeControlCharacters(entry.fileName)}.report.html`;
  createElement("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_URL_TTL_MS);
}

function formatPaths(paths) {
  const listed = paths.slice(0, MAX_LISTED_PATHS).map(escapeControlCharacters).join(", ");
  return paths.length > MAX_LISTED_PATHS ? `${listed} and ${paths.length - MAX_LISTED_PATHS} more` : listed;
}

function formatSkippedNotice({ files, skippedPaths, unreadablePaths }) {
  const medium = session.model.medium === "image" ? "images" : "video or audio";
  const sentences = [];
  if (!files.length) sentences.push(`Found no ${medium} to score.`);
  if (skippedPaths.length) sentences.push(`Skipped, as not named as ${medium}: ${formatPaths(skippedPaths)}.`);
  if (unreadablePaths.length) sentences.push(`The browser cannot read ${formatPaths(unreadablePaths)}.`);
  return sentences.join(" ");
}

function addFiles(selection) {
  setMessage(getElement("skipped-notice"), formatSkippedNotice(selection));
  let totalStoredBytes = entries.reduce((sum, entry) => sum + entry.metadata.storedBytes, 0);
  const firstIndex = entries.length;
  for (const { path, file } of selection.files) {
    const availableBytes = Math.min(MAX_STORED_MEDIA_BYTES - totalStoredBytes, session.model.max_upload_bytes);
    const shouldStore = file.size <= availableBytes;
    const storedBytes = shouldStore ? file.size : 0;
    totalStoredBytes += storedBytes;
    const entry = appendEntry({ id: generateId(), path, storedBytes }, file);
    if (shouldStore) mediaStorageQueue = mediaStorageQueue.then(() => entry.storeFile());
    entry.enqueue();
  }
  saveEntryList();
  if (selection.files.length) selectEntry(entries[firstIndex]);
}

/** Rebuilds the list that this tab had before a reload. Requires `session.model`. */
export async function restoreFiles() {
  const restoredEntries = (loadValue("entries") ?? []).map((metadata) => appendEntry(metadata));
  const selectedEntryId = loadValue("selectedEntryId");
  selectEntry(restoredEntries.find((entry) => entry.metadata.id === selectedEntryId) ?? null);
  for (const entry of restoredEntries) await entry.restore();
}

export function pausePlayer() {
  player?.pause();
}

/** `onDrop` is called when files are dropped anywhere on the page. */
export function setUpFiles(onDrop) {
  getElement("save-report").onclick = () => downloadReport(selectedEntry);
  for (const input of document.querySelectorAll("#drop-zone input")) {
    input.onchange = () => {
      addFiles(collectChosenFiles(input));
      input.value = ""; // so that choosing the same file again fires a change event
    };
  }

  async function handleDragEvent(event) {
    event.preventDefault();
    getElement("drop-zone").classList.toggle("drag-over", event.type === "dragover");
    if (event.type !== "drop" || !session.model || !event.dataTransfer.types.includes("Files")) return;
    onDrop();
    addFiles(await collectDroppedFiles(event.dataTransfer));
  }
  for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, handleDragEvent);
}
