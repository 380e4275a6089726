// Face boxes over the video, and the layout of their labels. A rectangle is [left, top, right, bottom].
import { createElement } from "./dom.js";

const HOLD_SECONDS = 0.1; // for which a box stays after its window
const LABEL_GAP = 3; // pixels between a label and its box's edge
const CLEARANCE_IN_LABEL_HEIGHTS = 3; // above and below the boxes of other faces

function intersects(first, second) {
  return first[0] < second[2] && second[0] < first[2] && first[1] < second[3] && second[1] < first[3];
}

function contains(outer, inner) {
  return outer[0] <= inner[0] && outer[1] <= inner[1] && inner[2] <= outer[2] && inner[3] <= outer[3];
}

function getMidpointTime({ start, end }) {
  return (start + end) / 2;
}

/** Returns a face's box at `time`, or null. It interpolates between window midpoints, but not across a cut or a gap. */
function interpolateBox(windows, time) {
  const index = windows.findLastIndex(({ start }) => start <= time);
  const current = windows[index];
  if (!current || time > current.end + HOLD_SECONDS) return null;
  const midpoint = getMidpointTime(current);
  const neighbor = windows[time < midpoint ? index - 1 : index + 1];
  const isAdjacent =
    neighbor && neighbor.start <= current.end + HOLD_SECONDS && current.start <= neighbor.end + HOLD_SECONDS;
  if (!isAdjacent || !intersects(current.box, neighbor.box)) return current.box;
  const weight = (time - midpoint) / (getMidpointTime(neighbor) - midpoint) || 0;
  return current.box.map((edge, side) => edge + weight * (neighbor.box[side] - edge));
}

/** Yields the rectangles that a label may occupy, best first: above, below, then inside `box`. */
function* generateCandidates([left, top, right, bottom], { width, height }) {
  const topEdges = [top - LABEL_GAP - height, bottom + LABEL_GAP, top + LABEL_GAP, bottom - LABEL_GAP - height];
  const leftEdges = [left, right - width, (left + right - width) / 2];
  for (const y of topEdges) {
    for (const x of leftEdges) yield [x, y, x + width, y + height];
  }
}

/**
 * Returns the longest label that fits, as { variantIndex, rectangle }, or null.
 * A label never covers another face's box. Outside its own box, it also avoids the strips above and below the other
 * boxes, where it would be read as theirs.
 */
function findLabelPlacement(box, labelSizes, otherBoxes, placedLabels, viewport) {
  for (const [variantIndex, size] of labelSizes.entries()) {
    const margin = CLEARANCE_IN_LABEL_HEIGHTS * size.height;
    const extendedBoxes = otherBoxes.map(([left, top, right, bottom]) => [left, top - margin, right, bottom + margin]);
    for (const rectangle of generateCandidates(box, size)) {
      const obstacles = [...(contains(box, rectangle) ? otherBoxes : extendedBoxes), ...placedLabels];
      const isInViewport = contains([0, 0, viewport.width, viewport.height], rectangle);
      const isClear = !obstacles.some((obstacle) => intersects(obstacle, rectangle));
      if (isInViewport && isClear) return { variantIndex, rectangle };
    }
  }
  return null;
}

function setRectangle(element, [left, top, right, bottom]) {
  element.style.left = `${left}px`;
  element.style.top = `${top}px`;
  element.style.width = `${right - left}px`;
  element.style.height = `${bottom - top}px`;
}

/** One face's box and label. */
class FaceAnnotation {
  #labelTexts; // longest first
  #labelSizes = null;

  constructor({ key, verdict, name, number, verdict_label: verdictLabel, windows }, onSelect) {
    this.windows = windows;
    this.#labelTexts = [`${name} · ${verdictLabel}`, name, `${number}`];
    const [title] = this.#labelTexts;
    const onclick = () => onSelect(key);
    this.boxElement = createElement("button", { className: `box ${verdict}`, title, ariaLabel: title, onclick });
    this.labelElement = createElement("span", { className: `box-label ${verdict}`, ariaHidden: true, onclick });
    this.boxElement.dataset.subject = key;
    this.labelElement.dataset.subject = key;
  }

  /** Returns the size of each label text. The label must be displayed. */
  measureLabels() {
    this.#labelSizes ??= this.#labelTexts.map((text) => {
      this.labelElement.textContent = text;
      const { width, height } = this.labelElement.getBoundingClientRect();
      return { width, height };
    });
    return this.#labelSizes;
  }

  setLabelPlacement(placement) {
    this.labelElement.hidden = !placement;
    if (!placement) return;
    const text = this.#labelTexts[placement.variantIndex];
    // Replacing the text node in every frame would cancel a click on it.
    if (this.labelElement.textContent !== text) this.labelElement.textContent = text;
    setRectangle(this.labelElement, placement.rectangle);
  }
}

export class BoxOverlay {
  #container;
  #frameSize;
  #annotations;
  #time = 0;

  /** `faces` are in order of label priority. Their boxes are in pixels of `frameSize`, which is [width, height]. */
  constructor(container, faces, frameSize, onSelect) {
    this.#container = container;
    this.#frameSize = frameSize;
    this.#annotations = faces.map((face) => new FaceAnnotation(face, onSelect));
    for (const { boxElement, labelElement } of this.#annotations) container.append(boxElement, labelElement);
    new ResizeObserver(() => this.render(this.#time)).observe(container);
  }

  render(time) {
    this.#time = time;
    const viewport = this.#container.getBoundingClientRect();
    if (!viewport.width) return;
    const scales = [viewport.width / this.#frameSize[0], viewport.height / this.#frameSize[1]];
    const visibleBoxes = new Map();
    for (const annotation of this.#annotations) {
      const box = interpolateBox(annotation.windows, time)?.map((edge, side) => edge * scales[side % 2]);
      annotation.boxElement.hidden = !box;
      annotation.labelElement.hidden = !box;
      if (box) visibleBoxes.set(annotation, box);
    }

    const placedLabels = [];
    for (const [annotation, box] of visibleBoxes) {
      setRectangle(annotation.boxElement, box);
      const otherBoxes = [...visibleBoxes.values()].filter((other) => other !== box);
      const placement = findLabelPlacement(box, annotation.measureLabels(), otherBoxes, placedLabels, viewport);
      annotation.setLabelPlacement(placement);
      if (placement) placedLabels.push(placement.rectangle);
    }
  }
}
