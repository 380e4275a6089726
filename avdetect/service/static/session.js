// The server's model description, and the token that the server may require.
import { createElement, getElement, setMessage } from "./dom.js";

// Mail and chat programs add these around a pasted token.
const SURROUNDING_QUOTES = /^[\s"'`‘’“”„«»]+|[\s"'`‘’“”„«»]+$/g;
const TOKEN_PATTERN = /^[A-Za-z0-9._~-]+$/;

export const session = { model: null, token: "", headers: {} };
const connectionCallbacks = [];

/** Resolves the next time that the server returns the model description. */
function waitForConnection() {
  return new Promise((resolve) => connectionCallbacks.push(resolve));
}

function renderModel(model) {
  getElement("model-name").textContent = `${model.architecture} on ${model.device}`;
  getElement("medium").textContent = model.medium === "image" ? "images" : "videos or recordings";
  getElement("caveats").replaceChildren(...model.caveats.map((caveat) => createElement("p", {}, caveat)));
  getElement("use-audio").parentElement.hidden = !model.streams.includes("audio");
  getElement("show-live").disabled = !model.live.available;
  getElement("show-live").title = model.live.reason ?? "";
  for (const element of document.querySelectorAll("main, nav")) element.hidden = false;
}

/** Fetches the model description, or shows the sign-in form if the server rejects the token. */
export async function fetchModel() {
  const response = await fetch("model", { headers: session.headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) {
    requestToken();
    return;
  }
  const body = await response.json();
  if (!response.ok) throw new Error(body.reason);
  session.model = body;
  getElement("sign-in").hidden = true;
  setMessage(getElement("session-error"));
  renderModel(session.model);
  for (const callback of connectionCallbacks.splice(0)) callback();
}

/** Shows the sign-in form, and resolves once the server has accepted a token. */
export function requestToken() {
  const message = session.token ? "The server does not accept this token. It may have changed." : "";
  setMessage(getElement("session-error"), message);
  getElement("sign-in").hidden = false;
  getElement("token").select();
  return waitForConnection();
}

function connectToServer() {
  fetchModel().catch((error) => setMessage(getElement("session-error"), error.message));
}

function submitToken(event) {
  event.preventDefault();
  const token = getElement("token").value.replace(SURROUNDING_QUOTES, "");
  if (!TOKEN_PATTERN.test(token)) {
    setMessage(getElement("session-error"), "A token has only letters, digits and . _ ~ - so check what you pasted.");
    return;
  }
  session.token = token;
  session.headers = { Authorization: `Bearer ${token}` };
  connectToServer();
}

/** Resolves once `session.model` is set, which may require a token. */
export function openSession() {
  getElement("sign-in").onsubmit = submitToken;
  connectToServer();
  return waitForConnection();
}
