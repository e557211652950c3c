// Asks the server, and keeps what was drawn for one view from staying under another's label.

import { put, quiet } from "./dom.js";

export class Refusal extends Error {}
export class Outdated extends Error {}

let visits = 0;
addEventListener("popstate", () => visits++);

export async function get(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  const visit = visits, response = await fetch(`${path}?${new URLSearchParams(given)}`);
  const body = await response.json();
  if (visit !== visits) throw new Outdated();
  if (!response.ok) throw new Refusal(body.error);
  return body;
}

const shown = new Map();
export const forget = () => shown.clear();

// Draws a part once for each query and `version`. What is being read then stays as it is.
export async function once(id, path, query, version, draw, clear = () => {}) {
  const key = JSON.stringify([query, version]);
  if (shown.get(id) === key) return;
  shown.delete(id);
  clear();
  put(id, quiet("Loading…"));
  try {
    const found = await get(path, query);
    if (shown.get(id) !== key) draw(found);
    shown.set(id, key);
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    put(id, quiet(error.message));
  }
}
