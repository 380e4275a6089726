// The page's entry point.
import { getElement } from "./dom.js";
import { pausePlayer, restoreFiles, setUpFiles } from "./files.js";
import { endCall, setUpLive } from "./live.js";
import { openSession } from "./session.js";
import { setUpStorage } from "./storage.js";

const VIEW_NAMES = ["files", "live"];

function showView(selectedName) {
  for (const name of VIEW_NAMES) {
    getElement(`${name}-view`).hidden = name !== selectedName;
    getElement(`show-${name}`).ariaPressed = name === selectedName;
  }
  if (selectedName === "files") endCall();
  else pausePlayer();
}

for (const name of VIEW_NAMES) getElement(`show-${name}`).onclick = () => showView(name);
setUpStorage();
setUpFiles(() => showView("files"));
setUpLive();
await openSession();
await restoreFiles();
