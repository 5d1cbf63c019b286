// Numbers, and the policy's text, as people read them.

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
/** Control characters would be invisible, and these others would turn the text around. */
const UNSAFE_CHARACTERS = /[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu;

export function figure(value) {
  if (value == null) return "–";
  return String(Number(value.toPrecision(Math.abs(value) < 1000 ? 3 : 5)));
}

export function size(bytes) {
  if (bytes == null) return "–";
  const power = Math.min(SIZE_UNITS.length - 1, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${figure(bytes / 1024 ** power)} ${SIZE_UNITS[power]}`;
}

/** The function that writes the values of the metric `key`. */
export const formatOf = (key) => (key.endsWith("_bytes") ? size : figure);

export const count = (number) => number.toLocaleString("en");

export const stepRange = (first, last) => (first === last ? `step ${first}` : `steps ${first}–${last}`);

/** A string as it is, and any other value as JSON. */
export function asText(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return text.replace(UNSAFE_CHARACTERS, (found) => `\\u{${found.codePointAt(0).toString(16)}}`);
}
