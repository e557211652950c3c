// The first tab: a run's problems, and its curves beside those of the runs it is compared with.

import { go, link, view } from "./address.js";
import { Chart, colourOf } from "./charts.js";
import { $, dot, el, number, put, quiet } from "./dom.js";
import { get } from "./server.js";
import { differences } from "./settings.js";

const VERDICTS = { Problem: "bad", Fine: "good", "Not checked": "quiet" };
const actions = {
  open: ({ name, curve }, place) => go({
    run: name, tab: "episodes",
    ...(curve.evaluations ? { evaluation: curve.evaluations[place], source: curve.source } : { step: curve.steps[place] }),
  }),
  zoom: (range) => go({ from: range?.[0], to: range?.[1] }),
};
const charts = new Map();
let arrangement = "";

function removeCharts() {
  charts.forEach((chart) => chart.remove());
  charts.clear();
  $("curves").replaceChildren();
  arrangement = "";
}

export function clearCurves() {
  removeCharts();
  for (const id of ["problems", "legend", "differences", "marks", "findings", "stages", "live"]) put(id);
}

export async function drawCurves(runs) {
  const [run] = runs, { from, to } = view(), range = from && to ? [Number(from), Number(to)] : undefined;
  drawFindings(run);
  put("legend",
    runs.length > 1 && runs.map(({ name, colour }) => el("span", {}, dot(colour), name)),
    range ? [el("span", {}, `Steps ${from} to ${to}`), link({ from: null, to: null }, "Show all steps")]
      : run.step > 0 && el("span", { class: "quiet" }, "Drag to zoom. Click a step, or use the arrow keys and Enter, for its episodes."));
  put("differences", runs.length > 1 && differences(runs));
  drawCharts(runs, range);
  put("marks", runs.map(({ name, marks }) => marks.map(({ step, text, run: branch }) =>
    quiet(runs.length > 1 && `${name}: `, `After step ${step}: `, branch && [link({ run: branch, tab: "" }, branch), " "], text))));
  drawStages(Object.entries(run.stages));
  drawLive(run.state === "running" || run.state === "pending" ? await get("live", { run: run.name }) : {});
}

// Charts stay in the page while their set does, so a hover or the keyboard's place is not lost.
function drawCharts(runs, range) {
  const sections = runs[0].sections.map(({ name, more }, n) => ({
    name, more, titles: [...new Set(runs.flatMap((run) => Object.keys(run.sections[n].curves)))],
  }));
  if (arrangement !== JSON.stringify(sections)) {
    removeCharts();
    arrangement = JSON.stringify(sections);
    const add = (title) => charts.set(title, new Chart(title, actions)).get(title).node;
    $("curves").append(...sections.filter(({ titles }) => titles.length).map(({ name, more, titles }) => {
      const all = el("button", { class: "link" }, `Show ${more} more`);
      all.onclick = () => go({ all: name });
      return el("div", {}, name && el("h3", {}, name, " ", more > 0 && all), el("section", { class: "charts" }, titles.map(add)));
    }));
  }
  const marks = runs[0].marks.map(({ step }) => step), none = { steps: [], values: [] };
  sections.forEach(({ titles }, n) => titles.forEach((title) => {
    const lines = runs.map(({ name, colour, sections }) => ({ name, colour, curve: sections[n].curves[title] ?? none }));
    charts.get(title).draw(lines, marks, range);
  }));
}

function drawFindings({ findings }) {
  put("problems", findings.filter(({ problem }) => problem).map(({ problem, advice, example }) =>
    el("p", { class: "card problem" }, el("b", {}, `${problem}. `), `${advice} `,
      example && link({ tab: "episodes", step: example.step, group: example.slot, episode: example.index }, "See an episode"))));
  put("findings", !findings.length && quiet("No step has been trained under these settings yet."),
    findings.map(({ question, verdict, figures }) => el("div", { class: "finding" },
      el("p", { class: "row" }, el("span", {}, question, " "), el("b", { class: VERDICTS[verdict] }, verdict)),
      quiet(figures[0].toUpperCase() + figures.slice(1)))));
}

function drawStages(stages) {
  const total = stages.reduce((sum, [, seconds]) => sum + seconds, 0);
  put("stages",
    el("div", { class: "bar" }, stages.map(([, seconds], n) => el("span", { style: `color: ${colourOf(n)}; flex-grow: ${seconds / total}` }))),
    stages.map(([name, seconds], n) => el("p", { class: "row" }, el("span", {}, dot(colourOf(n)), name), `${number(seconds)} s`)));
}

function drawLive({ queues, engines = [] }) {
  const row = (...cells) => el("p", { class: "row" }, cells.map((cell) => el("span", {}, cell)));
  put("live",
    queues ? Object.entries(queues).map(([name, count]) => row(`Groups ${name}`, count)) : quiet("The run is not live."),
    engines.map((e) => row(`Engine ${e.address}`, `${e.state} · ${e.requests} requests · cache ${Math.round(100 * e.cache_use)}%`)));
}
