// DOM and text formatting helpers.

// The characters that avdetect/utils/text.py escapes: controls, except the format characters that ordinary spelling uses.
const CONTROL_CHARACTERS = /(?![\u00ad\u061c\u180e\u200b-\u200f\u2060])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;

export function getElement(id) {
  return document.getElementById(id);
}

/** Creates an element. Strings in `children` become text nodes, never markup. */
export function createElement(tagName, properties = {}, ...children) {
  const element = document.createElement(tagName);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/** Sets the text of `element`, and hides the element if `text` is empty. */
export function setMessage(element, text = "") {
  element.textContent = text;
  element.hidden = !text;
}

/** Replaces each control character with its Python escape sequence, so that it cannot hide or reorder text. */
export function escapeControlCharacters(text) {
  return text.replace(CONTROL_CHARACTERS, (character) => {
    const hex = character.codePointAt(0).toString(16);
    if (hex.length <= 2) return `\\x${hex.padStart(2, "0")}`;
    if (hex.length <= 4) return `\\u${hex.padStart(4, "0")}`;
    return `\\U${hex.padStart(8, "0")}`;
  });
}

export function formatPercent(fraction) {
  return `${100 * fraction}%`;
}

/** Formats `seconds` as m:ss.s. */
export function formatTime(seconds) {
  const tenths = Math.round(10 * seconds);
  const minutes = Math.floor(tenths / 600);
  const remainingSeconds = (tenths % 600) / 10;
  return `${minutes}:${remainingSeconds.toFixed(1).padStart(4, "0")}`;
}
