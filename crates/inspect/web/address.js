// The view is kept in the page's address, so that a link or a reload shows the same thing.

/** A mistake in the address or in a field, which the user can correct. */
export class BadInput extends Error {}

const parameters = () => new URLSearchParams(location.hash.slice(1));

export const chosen = (name) => parameters().get(name);

function withChanges(changes) {
  const all = parameters();
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") all.delete(name);
    else all.set(name, Array.isArray(value) ? JSON.stringify(value) : value);
  }
  return `#${all}`;
}

/** Changes the view. The browser's Back button undoes it. */
export function choose(changes) {
  location.hash = withChanges(changes);
}

/** Changes the view with no entry in the history, as each key typed into a search should. */
export function adjust(changes) {
  location.replace(withChanges(changes));
}

/** Writes a default into the address, so that a link still shows this view once the default has moved on. */
export function settle(changes) {
  history.replaceState(null, "", withChanges(changes));
}

/** The whole number under `name`, or null. `meaning` names it in the error. */
export function chosenNumber(name, meaning) {
  const text = chosen(name)?.trim();
  if (!text) return null;
  if (!/^\d{1,15}$/.test(text)) throw new BadInput(`${meaning} is a whole number, such as 12, and “${text}” is not.`);
  return Number(text);
}

/** The list under `name`, or null if there is none whose items are all `isValid`. */
export function chosenList(name, isValid) {
  try {
    const list = JSON.parse(chosen(name));
    return Array.isArray(list) && list.every(isValid) ? list : null;
  } catch {
    return null;
  }
}

/** The `[start, end]` under `name`, or null. */
export function chosenRange(name) {
  const range = chosenList(name, (end) => Number.isFinite(end) && end >= 0 && end <= Number.MAX_SAFE_INTEGER);
  return range?.length === 2 && range[0] < range[1] ? range : null;
}
