// The view lives in the address, so a reload, the back button and a link all keep it.

import { el } from "./dom.js";

// These say which runs are shown. The other keys belong to one tab.
const OF_RUNS = ["run", "compare"];

export const view = () => Object.fromEntries(new URLSearchParams(location.search));
// A run that is unticked leaves its place empty, so that the others keep their colours.
export const compared = () => new URLSearchParams(location.search).getAll("compare");

// A change that names a tab starts it afresh. A value of null or "" removes its key.
export function address(change) {
  const query = new URLSearchParams(location.search);
  for (const key of "tab" in change ? [...query.keys()] : []) if (!OF_RUNS.includes(key)) query.delete(key);
  for (const [key, value] of Object.entries(change)) {
    query.delete(key);
    if (Array.isArray(value)) value.forEach((item) => query.append(key, item));
    else if (value !== null && value !== undefined && value !== "") query.set(key, value);
  }
  return `?${query}`;
}

export const link = (change, ...children) => el("a", { href: address(change) }, children);
// Writes down what was chosen for the reader, such as the latest step, so that it stays.
export const settle = (change) => history.replaceState(null, "", address(change));
export const go = (change) => visit(address(change));

function visit(target) {
  const before = view();
  history.pushState(null, "", target);
  if (before.tab !== view().tab || before.run !== view().run) scrollTo(0, 0);
  dispatchEvent(new Event("popstate"));
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href^='?']");
  if (!target || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  visit(target.getAttribute("href"));
});
