// Draws the view that the address names, and keeps it up to date.

import { address, compared, go, link, settle, view } from "./address.js";
import { colourOf } from "./charts.js";
import { clearCurves, drawCurves } from "./curves.js";
import { $, dot, el, put, quiet } from "./dom.js";
import { drawEpisodes } from "./episodes.js";
import { drawPrompt, drawSearch, drawWon } from "./lists.js";
import { forget, get, Outdated, Refusal } from "./server.js";
import { drawSettings } from "./settings.js";

const TABS = {
  curves: { title: "Curves", draw: drawCurves },
  episodes: { title: "Episodes", draw: drawEpisodes },
  search: { title: "Search", draw: drawSearch },
  prompt: { title: "Prompt", draw: drawPrompt, isListed: false },
  won: { title: "Won and lost", draw: drawWon },
  settings: { title: "Settings", draw: drawSettings },
};
const STATES = { running: "good", failed: "bad", stopped: "bad", damaged: "bad" };
const REFRESH_MILLISECONDS = 3000;
let shownRun = null;

const tabOf = ({ tab }) => (Object.hasOwn(TABS, tab ?? "") ? tab : "curves");

function showTab(tab) {
  for (const node of document.querySelectorAll("[data-tab]")) node.hidden = node.dataset.tab !== tab;
}

// Nothing of one run may stay under the name of another, or under an error.
function clear(title) {
  shownRun = null;
  forget();
  clearCurves();
  put("title", title);
  for (const id of ["state", "progress", "about", "tabs", "task", "episodes", "found", "visits", "changed", "settings"]) put(id);
  showTab(null);
}

function drawRuns(listed, places) {
  put("runs", listed.map(({ name, state }) => {
    const place = places.indexOf(name);
    const tick = el("input", { type: "checkbox", "aria-label": `Compare ${name}`, checked: place >= 0 && "", disabled: place === 0 && "" });
    tick.onchange = () => go({ compare: ticked(name, tick.checked) });
    const href = address({ run: name, tab: "", compare: compared().map((other) => (other === name ? places[0] : other)) });
    return el("li", { "aria-current": place === 0 && "true" }, tick,
      el("a", { href }, dot(place < 0 ? "transparent" : colourOf(place)), name), el("span", { class: STATES[state] ?? "quiet" }, state));
  }));
}

function ticked(name, isOn) {
  const names = compared().map((other) => (other === name ? "" : other)), free = names.indexOf("");
  if (isOn) names[free < 0 ? names.length : free] = name;
  return names.slice(0, names.findLastIndex(Boolean) + 1);
}

function drawHeader(run, tab) {
  const { name, state, reason, step, steps, model, origin } = run;
  document.title = `${name} · groupmesh`;
  put("state", el("b", { class: STATES[state] ?? "quiet" }, state));
  put("progress", `step ${step} of ${steps} · ${model}`);
  put("about",
    reason && el("p", { class: `reason ${STATES[state] === "bad" ? "card problem" : "quiet"}` }, `Reason: ${reason}`),
    origin && quiet("Branched from ", origin.run ? link({ run: origin.run, tab: "" }, origin.run) : origin.place,
      origin.step !== null && ` at step ${origin.step}`));
  put("tabs", Object.entries(TABS).filter(([key, { isListed = true }]) => isListed || key === tab).map(([key, { title }]) =>
    el("a", { href: address(key === tab ? {} : { tab: key }), "aria-current": key === tab && "page" }, title)));
}

// Returns what is wrong with any run that is compared.
async function draw() {
  if (shownRun !== view().run) clear(view().run ?? "");
  const listed = await get("runs");
  if (!view().run && listed.length) settle({ run: listed[0].name });
  const { run: name, from, to, all } = view(), tab = tabOf(view()), places = [name, ...compared()];
  drawRuns(listed, places);
  put("title", name ?? "No runs here yet");
  if (!name) return "";
  const load = async (other) => ({
    ...listed.find((run) => run.name === other), colour: colourOf(places.indexOf(other)),
    ...(await get("run", { run: other, from, to, all })),
  });
  const results = await Promise.allSettled([...new Set(places.filter(Boolean))].map(load));
  const failures = results.filter(({ reason }) => reason).map(({ reason }) => reason);
  const fatal = failures.find((error) => !(error instanceof Refusal)) ?? results[0].reason;
  if (fatal) throw fatal;
  const runs = results.filter(({ value }) => value).map(({ value }) => value);
  shownRun = name;
  drawHeader(runs[0], tab);
  showTab(tab);
  await TABS[tab].draw(runs);
  return failures.map((error) => error.message).join("\n");
}

async function refresh() {
  let trouble, isStale = false;
  try {
    trouble = await draw();
  } catch (error) {
    if (error instanceof Outdated) return;
    if (error instanceof Refusal) clear(view().run ?? "");
    isStale = !(error instanceof Refusal);
    trouble = isStale ? `The server does not answer, so this may be out of date (${error.message}).` : error.message;
  }
  put("trouble", trouble);
  $("trouble").hidden = !trouble;
  document.body.classList.toggle("stale", isStale);
}

$("skip").onclick = () => $("main").focus();
addEventListener("popstate", refresh);
let resizing;
addEventListener("resize", () => {
  clearTimeout(resizing);
  resizing = setTimeout(refresh, 150);
});
for (;;) {
  if (!document.hidden || !shownRun) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MILLISECONDS));
}
