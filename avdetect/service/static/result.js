// Inserts the server-rendered HTML of a file's result, and connects it to the player.
import { createElement, formatPercent } from "./dom.js";

/** Highlights the card, timeline rows and box of the face or voice `key`, and shows only its gallery. */
function selectSubject(container, key) {
  for (const element of container.querySelectorAll("[data-subject]")) {
    element.classList.toggle("selected", element.dataset.subject === key);
  }
  for (const card of container.querySelectorAll(".subject")) card.ariaPressed = card.dataset.subject === key;
  const topWindows = container.querySelector(".top-windows");
  if (topWindows) topWindows.hidden = !topWindows.querySelector(".selected");
}

/** Makes `element` a button for the mouse and the keyboard. */
function addButtonBehavior(element, onActivate) {
  element.tabIndex = 0;
  element.role = "button";
  element.onclick = onActivate;
  element.onkeydown = (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    onActivate();
  };
}

function setUpTimeline(timeline, player) {
  const scroller = timeline.querySelector(".scroller");
  const rows = timeline.querySelector(".timeline-rows");
  const duration = Number(timeline.dataset.end);
  const zoomLevels = timeline.dataset.zoomLevels.split(" ");
  const zoomButtons = zoomLevels.map((level) =>
    createElement("button", { onclick: () => setZoom(level) }, `${level}×`),
  );

  function getPlayheadOffset() {
    return (player.time / duration) * rows.offsetWidth;
  }

  function scrollToPlayhead() {
    scroller.scrollLeft = getPlayheadOffset() - scroller.clientWidth / 2;
  }

  function setZoom(level) {
    rows.style.width = formatPercent(level);
    for (const axis of rows.querySelectorAll(".axis")) axis.toggleAttribute("hidden", axis.dataset.zoomLevel !== level);
    for (const [index, button] of zoomButtons.entries()) button.ariaPressed = zoomLevels[index] === level;
    scrollToPlayhead();
  }

  for (const row of timeline.querySelectorAll(".timeline-row")) {
    row.onclick = ({ target, clientX }) => {
      if (row.dataset.subject) player.onSelectSubject(row.dataset.subject);
      const plotBounds = target.closest(".score-plot")?.getBoundingClientRect();
      if (plotBounds) player.seek(((clientX - plotBounds.left) / plotBounds.width) * duration);
    };
  }

  if (zoomLevels.length > 1) {
    const groupProperties = { className: "zoom-controls", role: "group", ariaLabel: "Zoom" };
    timeline.querySelector("h2").append(createElement("span", groupProperties, ...zoomButtons));
    setZoom(zoomLevels[0]);
  }

  player.onTimeChange = (time) => {
    rows.style.setProperty("--playhead-position", formatPercent(Math.min(time / duration, 1)));
    const visibleOffset = getPlayheadOffset() - scroller.scrollLeft;
    if (visibleOffset < 0 || visibleOffset > scroller.clientWidth) scrollToPlayhead();
  };
}

/** `html` comes from the server's templates, which escape every value. `player` is null if nothing can be played. */
export function renderResult(container, html, player) {
  container.innerHTML = html;
  if (!player) return;
  container.querySelector(".verdict").after(player.element);
  player.onSelectSubject = (key) => selectSubject(container, key);

  const timeline = container.querySelector(".timeline");
  if (timeline) setUpTimeline(timeline, player);
  for (const figure of container.querySelectorAll(".top-window")) {
    addButtonBehavior(figure, () => {
      player.seek(Number(figure.dataset.time));
      player.element.scrollIntoView({ block: "nearest" });
    });
  }
  for (const card of container.querySelectorAll(".subject")) {
    addButtonBehavior(card, () => {
      selectSubject(container, card.dataset.subject);
      const topWindow = container.querySelector(".gallery.selected .top-window");
      player.seek(Number(topWindow?.dataset.time ?? card.dataset.start));
    });
  }
  // The first card is the most suspicious subject's.
  container.querySelector(".subject")?.click();
}
