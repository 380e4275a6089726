// Storage that survives a reload and ends with the tab.
//
// Small values are in sessionStorage. Results and media exceed its quota, so they are in IndexedDB, which outlives the
// tab. They are encrypted with a key in sessionStorage, and are unreadable once the browser discards that key.
import { getElement } from "./dom.js";

const DATABASE_NAME = "avdetect";
const STORE_NAME = "records";
const LAST_SEEN_PREFIX = "avdetect-last-seen:";
const HEARTBEAT_INTERVAL_MS = 60 * 60 * 1000;
const RECORD_TTL_MS = 7 * 24 * 60 * 60 * 1000; // since the tab was last seen
const ID_BYTES = 16;
const KEY_BYTES = 32;
const IV_BYTES = 12;

function generateRandomBytes(byteCount) {
  return crypto.getRandomValues(new Uint8Array(byteCount));
}

export function generateId() {
  return generateRandomBytes(ID_BYTES).join("-");
}

/** Tells the user that storage is blocked or full, and makes the browser confirm a reload. */
function reportStorageFailure() {
  getElement("storage-error").hidden = false;
  window.onbeforeunload = (event) => event.preventDefault();
}

/** Returns the JSON value that this tab saved under `name`, or null. */
export function loadValue(name) {
  try {
    return JSON.parse(sessionStorage.getItem(name));
  } catch {
    return null;
  }
}

export function saveValue(name, value) {
  try {
    sessionStorage.setItem(name, JSON.stringify(value));
  } catch {
    reportStorageFailure();
  }
}

const tab = loadValue("tab") ?? { id: generateId(), key: [...generateRandomBytes(KEY_BYTES)] };
saveValue("tab", tab);

/** Runs AES-GCM's `operation`, "encrypt" or "decrypt". Browsers provide it only on localhost and over HTTPS. */
async function applyCipher(operation, iv, bytes) {
  if (!isSecureContext) return bytes;
  const key = await crypto.subtle.importKey("raw", new Uint8Array(tab.key), "AES-GCM", false, [operation]);
  return crypto.subtle[operation]({ name: "AES-GCM", iv }, key, bytes);
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE_NAME);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE_NAME);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

let databasePromise = null;

/** Resolves to the result of the request that `createRequest` makes on the object store, once it is committed. */
async function runTransaction(mode, createRequest) {
  databasePromise ??= openDatabase();
  const database = await databasePromise;
  const transaction = database.transaction(STORE_NAME, mode);
  const request = createRequest(transaction.objectStore(STORE_NAME));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Saves `blob` as the record `name` of the entry `entryId`. Rejects if storage is blocked or full. */
export async function saveBlob(entryId, name, blob) {
  const iv = generateRandomBytes(IV_BYTES);
  const bytes = await applyCipher("encrypt", iv, await blob.arrayBuffer());
  await runTransaction("readwrite", (store) => store.put({ iv, bytes }, [tab.id, entryId, name]));
}

/** Resolves to the blob that `saveBlob` saved, or to null. */
export async function loadBlob(entryId, name) {
  try {
    const record = await runTransaction("readonly", (store) => store.get([tab.id, entryId, name]));
    return record ? new Blob([await applyCipher("decrypt", record.iv, record.bytes)]) : null;
  } catch {
    return null;
  }
}

export function saveResult(entryId, result) {
  return saveBlob(entryId, "result", new Blob([JSON.stringify(result)])).catch(reportStorageFailure);
}

export async function loadResult(entryId) {
  const blob = await loadBlob(entryId, "result");
  return blob && JSON.parse(await blob.text());
}

function deleteByKeyPrefix(prefix) {
  const range = IDBKeyRange.bound(prefix, [...prefix, []]); // an array sorts after every string
  return runTransaction("readwrite", (store) => store.delete(range));
}

export function deleteEntryRecords(entryId) {
  return deleteByKeyPrefix([tab.id, entryId]).catch(reportStorageFailure);
}

function recordHeartbeat() {
  localStorage.setItem(LAST_SEEN_PREFIX + tab.id, Date.now());
}

async function deleteExpiredRecords() {
  for (const [key, lastSeen] of Object.entries(localStorage)) {
    if (!key.startsWith(LAST_SEEN_PREFIX) || Date.now() - lastSeen < RECORD_TTL_MS) continue;
    await deleteByKeyPrefix([key.slice(LAST_SEEN_PREFIX.length)]);
    localStorage.removeItem(key);
  }
}

/** Marks this tab as open, and deletes the records of tabs that have not been open for RECORD_TTL_MS. */
export async function setUpStorage() {
  try {
    recordHeartbeat();
    setInterval(recordHeartbeat, HEARTBEAT_INTERVAL_MS);
    await deleteExpiredRecords();
  } catch {
    reportStorageFailure();
  }
}
