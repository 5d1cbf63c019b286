// Questions to `tidepool dashboard`.

/** The server did not answer at all, as when it has ended or a tunnel has closed. */
export class LostConnection extends Error {}

/** A large log on a slow disk can take this long. */
const USUAL_PATIENCE_MS = 120_000;

export function route(topic, question) {
  const given = Object.entries(question).filter(([, value]) => value != null);
  const encoded = given.map(([name, value]) => [name, Array.isArray(value) ? JSON.stringify(value) : value]);
  return `api/${topic}?${new URLSearchParams(encoded)}`;
}

export async function ask(topic, question = {}, patienceMs = USUAL_PATIENCE_MS) {
  let response;
  let text;
  try {
    response = await fetch(route(topic, question), { signal: AbortSignal.timeout(patienceMs) });
    text = await response.text();
  } catch (cause) {
    throw new LostConnection("no answer", { cause });
  }
  if (!response.ok) throw new Error(text);
  return JSON.parse(text);
}
